"""Planted: every task is sent the whole tariff table as an argument, although it reads little of it."""

import contextlib
import multiprocessing
import sys
import threading
import time

EXPECTED = {
    "kinds": ["pool-overhead"],
    "functions": ["price_row", "dispatch_rows"],
    "words": ["arguments", "argument"],
    "has_fix": True,
}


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


SHARED = {}


def keep_tariff(tariff):
    SHARED["tariff"] = tariff


def price_row(row, tariff):
    tariff = tariff or SHARED["tariff"]
    return sum(tariff[f"item-{(row * 31 + n) % 60_000}"][0] for n in range(2000))


def dispatch_rows(pool, tariff):
    pending = [pool.apply_async(price_row, (row, tariff)) for row in range(90)]
    return sum(result.get() for result in pending)


def main(fixed):
    tariff = {f"item-{n}": (n % 97, n / 3) for n in range(60_000)}
    options = {"initializer": keep_tariff, "initargs": (tariff,)} if fixed else {}
    with multiprocessing.get_context("fork").Pool(2, **options) as pool, metrics(time.process_time):
        print(dispatch_rows(pool, None if fixed else tariff))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
