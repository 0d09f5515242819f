"""Healthy: a two-stage process pipeline whose stages take the same time per item."""

import contextlib
import multiprocessing
import threading

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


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


def roll_dough(outbox):
    for item in range(180):
        outbox.put(mix(200_000, item))
    outbox.put(None)


def crimp_edges(inbox, total):
    for code in iter(inbox.get, None):
        total.value += mix(200_000, code)


def main():
    context = multiprocessing.get_context("spawn")
    belt, total = context.Queue(16), context.RawValue("q", 0)
    stages = [
        context.Process(target=roll_dough, args=(belt,)),
        context.Process(target=crimp_edges, args=(belt, total)),
    ]
    for stage in stages:
        stage.start()
    with metrics(belt.qsize):
        for stage in stages:
            stage.join()
    print(total.value)


if __name__ == "__main__":
    main()
