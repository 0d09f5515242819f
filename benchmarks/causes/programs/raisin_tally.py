"""Planted: workers make two round trips to a Manager dict for every item that they count."""

import contextlib
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, as_completed

EXPECTED = {
    "kinds": ["pool-overhead"],
    "functions": ["sort_bunches"],
    "words": ["manager", "proxy"],
    "has_fix": True,
}


def mix(rounds, seed):
    value = seed
    for n in range(rounds):
        value = (value * 31 + n) % 1_000_003
    return value


@contextlib.contextmanager
def watchdog(seconds):
    timer = threading.Timer(seconds, print, ("still running",), {"file": sys.stderr})
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def sort_bunches(shared, part, fixed):
    counts = {} if fixed else shared
    for bunch in range(2500):
        key = (part, mix(150, bunch) % 20)
        counts[key] = counts.get(key, 0) + 1
    if fixed:
        shared.update(counts)


def main(fixed):
    context = multiprocessing.get_context("forkserver")
    with watchdog(40), context.Manager() as manager, ProcessPoolExecutor(2, mp_context=context) as pool:
        shared = manager.dict()
        for future in as_completed([pool.submit(sort_bunches, shared, part, fixed) for part in range(14)]):
            future.result()
        print(sum(shared.values()))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
