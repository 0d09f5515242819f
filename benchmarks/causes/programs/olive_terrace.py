"""Planted: one of three workers repeats a boundary survey every round and is late at the Barrier."""

import contextlib
import multiprocessing
import sys
import threading

EXPECTED = {
    "kinds": ["straggler"],
    "functions": ["survey_boundary", "tend_terrace"],
    "words": [],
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


def survey_boundary():
    return sum(post * post % 11 for post in range(1_000_000))


def tend_terrace(rank, barrier, totals, fixed):
    boundary = None
    for turn in range(36):
        totals[rank] += mix(60_000, rank + turn) % 10
        if rank == 2:
            if boundary is None or not fixed:
                boundary = survey_boundary()
            totals[rank] += boundary % 10
        barrier.wait(30)


def main(fixed):
    context = multiprocessing.get_context("spawn")
    barrier, totals = context.Barrier(3), context.RawArray("q", 3)
    crew = [context.Process(target=tend_terrace, args=(rank, barrier, totals, fixed)) for rank in range(3)]
    with watchdog(30):
        for process in crew:
            process.start()
        for process in crew:
            process.join()
    print(list(totals))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
