"""Planted: twenty CPU-bound worker processes compete for two cores."""

import collections
import contextlib
import multiprocessing
import sys
import threading

EXPECTED = {
    "kinds": ["cpu-starvation"],
    "functions": ["grade_tray", "mix", "picker"],
    "words": [],
    "has_fix": True,
}


def mix(rounds, seed):
    value = seed
    for n in range(rounds):
        value = (value * 31 + n) % 1_000_003
    return value


@contextlib.contextmanager
def metrics(gauge):
    stop, readings = threading.Event(), []

    def poll():
        while not stop.wait(0.2):
            readings.append(gauge())

    thread = threading.Thread(target=poll, name="metrics", daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        stop.set()
        thread.join()


def grade_tray(tray):
    return mix(320_000, tray) % 5


def picker(inbox, outbox):
    for tray in iter(inbox.get, None):
        outbox.put(grade_tray(tray))


def main(fixed):
    context = multiprocessing.get_context("fork")
    inbox, outbox = context.Queue(), context.Queue()
    crew = [context.Process(target=picker, args=(inbox, outbox)) for _ in range(2 if fixed else 20)]
    for process in crew:
        process.start()
    for tray in [*range(200), *[None] * len(crew)]:
        inbox.put(tray)
    with metrics(inbox.qsize):
        grades = collections.Counter(outbox.get() for _ in range(200))
    for process in crew:
        process.join()
    print(sorted(grades.items()))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
