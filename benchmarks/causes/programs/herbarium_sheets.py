"""Nothing is wrong: a busy pool hands small results to a writer thread that keeps up."""

import json
import multiprocessing as mp
import queue
import tempfile
import threading

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def outline(sheet):
    return sum(i * sheet % 7 for i in range(300_000))


def veins(sheet):
    return sum(i * sheet % 11 for i in range(300_000))


def describe(sheet):
    return {"sheet": sheet, "outline": outline(sheet), "veins": veins(sheet)}


def write_labels(labels, file):
    for label in iter(labels.get, None):
        file.write(json.dumps(label) + "\n")
        file.flush()


def main():
    labels = queue.SimpleQueue()
    with mp.Pool(2) as pool, tempfile.TemporaryFile("w") as file:
        writer = threading.Thread(target=write_labels, args=(labels, file))
        writer.start()
        for label in pool.imap_unordered(describe, range(90)):
            labels.put(label)
        labels.put(None)
        writer.join()


if __name__ == "__main__":
    main()
