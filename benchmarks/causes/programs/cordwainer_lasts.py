"""The parent joins its workers before it drains their queue, so they never finish. A watchdog ends them."""

import multiprocessing as mp
import sys
import threading

EXPECTED = {"kinds": ["hang"], "functions": ["collect", "carve"], "words": [], "has_fix": True}


def carve(size, shelf):
    outline = [i * size % 251 for i in range(300_000)]
    shelf.put(bytes(outline))


def watchdog(workers, finished):
    if not finished.wait(3.2):
        for worker in workers:
            worker.kill()


def collect(workers, shelf, drain):
    lasts = [shelf.get() for _ in workers] if drain else []
    for worker in workers:
        worker.join()
    return lasts


def main(fixed):
    shelf, finished = mp.Queue(), threading.Event()
    workers = [mp.Process(target=carve, args=(size, shelf)) for size in (38, 42)]
    for worker in workers:
        worker.start()
    threading.Thread(target=watchdog, args=(workers, finished), daemon=True).start()
    collect(workers, shelf, fixed)
    finished.set()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
