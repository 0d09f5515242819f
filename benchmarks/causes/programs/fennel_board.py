"""Healthy: a pool recycles workers rarely, has a cheap initializer, and reports little to a Manager."""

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


STATE = {}


def set_station(progress):
    STATE["progress"] = progress
    STATE["table"] = [n * n % 97 for n in range(5000)]


def slice_bulb(bulb):
    code = mix(1_100_000, STATE["table"][bulb])
    STATE["progress"][bulb] = code
    return code


def main():
    context = multiprocessing.get_context("forkserver")
    with context.Manager() as manager:
        progress = manager.dict()
        with (
            context.Pool(2, set_station, (progress,), maxtasksperchild=16) as pool,
            metrics(lambda: len(progress)),
        ):
            print(sum(pool.imap(slice_bulb, range(60))))


if __name__ == "__main__":
    main()
