"""Planted: a worker leaks about 350 MB through an unbounded cache whose keys never repeat."""

import functools
import hashlib
import multiprocessing as mp
import time

EXPECTED = {"kinds": ["memory-growth"], "functions": ["radar_frame"], "words": [], "has_fix": False}


@functools.cache
def radar_frame(sweep):
    return hashlib.shake_128(b"%d" % sweep).digest(1_000_000)


def count_echoes(frame):
    return frame.count(255, 0, 200_000)


def watchkeeper(sweeps, total):
    while (sweep := sweeps.get()) is not None:
        total.value += count_echoes(radar_frame(sweep))
        sweeps.task_done()
    sweeps.task_done()


def main():
    context = mp.get_context("spawn")
    sweeps, total = context.JoinableQueue(), context.Value("q", 0)
    worker = context.Process(target=watchkeeper, args=(sweeps, total))
    worker.start()
    for sweep in range(350):
        sweeps.put(sweep)
        time.sleep(0.009)
    sweeps.put(None)
    sweeps.join()
    worker.join()
    print(total.value)


if __name__ == "__main__":
    main()
