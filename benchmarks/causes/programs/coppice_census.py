"""One wood is far larger than the others, so one worker runs on alone."""

import multiprocessing as mp
import sys
import threading

EXPECTED = {"kinds": ["pool-uneven"], "functions": ["count_stools"], "words": [], "has_fix": True}

WOODS = [100_000] * 12 + [28_000_000]


def count_stools(span):
    return sum(i * i % 7 == 1 for i in range(*span))


def plots(limit):
    for size in WOODS:
        for start in range(0, size, limit):
            yield start, min(size, start + limit)


def progress(counts, stop, marks):
    while not stop.wait(0.2):
        marks.append(len(counts))


def main(fixed):
    counts, stop = [], threading.Event()
    with mp.Pool(2) as pool:
        threading.Thread(target=progress, args=(counts, stop, []), daemon=True).start()
        for count in pool.imap_unordered(count_stools, plots(500_000 if fixed else max(WOODS))):
            counts.append(count)
    stop.set()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
