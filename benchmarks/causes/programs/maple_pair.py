"""Healthy: two workers do equal work between meetings at a Barrier."""

import contextlib
import multiprocessing
import sys
import threading

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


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


def boil_sap(rank, barrier, levels):
    level = rank
    for turn in range(24):
        levels[turn % 2 * 2 + rank] = mix(1_200_000, level)
        barrier.wait(30)
        level = levels[turn % 2 * 2 + 1 - rank]


def main():
    context = multiprocessing.get_context("forkserver")
    barrier, levels = context.Barrier(2), context.RawArray("q", 4)
    pans = [context.Process(target=boil_sap, args=(rank, barrier, levels)) for rank in range(2)]
    with watchdog(30):
        for pan in pans:
            pan.start()
        for pan in pans:
            pan.join()
    print(list(levels))


if __name__ == "__main__":
    main()
