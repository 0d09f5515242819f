"""Planted: the middle one of three pipeline stages takes far longer per item than the others."""

import contextlib
import multiprocessing
import sys
import threading

EXPECTED = {"kinds": ["slow-stage"], "functions": ["stone_fruit"], "words": [], "has_fix": True}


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


def wash_fruit(outbox):
    for item in range(100):
        outbox.put((item, mix(25_000, item)))
    outbox.put(None)


def stone_fruit(inbox, outbox, fixed):
    tables = {}
    for item, code in iter(inbox.get, None):
        size = item % 4
        if not fixed or size not in tables:
            tables[size] = sum(n * n % (size + 7) for n in range(400_000))
        outbox.put(code + tables[size])
    outbox.put(None)


def pack_fruit(inbox, report):
    report.send(sum(mix(25_000, code) for code in iter(inbox.get, None)))


def main(fixed):
    context = multiprocessing.get_context("spawn")
    washed, stoned = context.Queue(4), context.Queue(4)
    result, report = context.Pipe(duplex=False)
    stages = [
        context.Process(target=wash_fruit, args=(washed,)),
        context.Process(target=stone_fruit, args=(washed, stoned, fixed)),
        context.Process(target=pack_fruit, args=(stoned, report)),
    ]
    for stage in stages:
        stage.start()
    with metrics(lambda: washed.qsize() + stoned.qsize()):
        print(result.recv())
    for stage in stages:
        stage.join()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
