"""Planted: lookup_price holds the catalogue's lock during a remote call, so six threads go one at a time."""

import contextlib
import functools
import logging
import logging.handlers
import queue
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {
    "kinds": ["lock-contention"],
    "functions": ["lookup_price", "ask_supplier"],
    "words": [],
    "has_fix": True,
}


def mix(rounds, seed):
    value = seed
    for n in range(rounds):
        value = (value * 31 + n) % 1_000_003
    return value


@contextlib.contextmanager
def logging_service():
    records = queue.Queue()
    log = logging.getLogger("kitchen")
    log.setLevel(logging.INFO)
    log.addHandler(logging.handlers.QueueHandler(records))
    with tempfile.TemporaryFile("w") as sink:
        listener = logging.handlers.QueueListener(records, logging.StreamHandler(sink))
        listener.start()
        try:
            yield log
        finally:
            listener.stop()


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


def ask_supplier(item):
    time.sleep(0.025)
    return item * 7 % 113


class Catalogue:
    def __init__(self, fixed):
        self.lock = threading.Lock()
        self.prices = {}
        self.fixed = fixed

    def lookup_price(self, item):
        price = ask_supplier(item) if self.fixed else None
        with self.lock:
            if item not in self.prices:
                self.prices[item] = ask_supplier(item) if price is None else price
            return self.prices[item]

    def size(self):
        with self.lock:
            return len(self.prices)


def quote_order(catalogue, log, order):
    total = sum(catalogue.lookup_price(order * 3 + line) for line in range(3))
    log.info("order %d costs %d, check %d", order, total, mix(10_000, total))
    return total


def main(fixed):
    catalogue = Catalogue(fixed)
    with logging_service() as log, metrics(catalogue.size), ThreadPoolExecutor(6) as pool:
        print(sum(pool.map(functools.partial(quote_order, catalogue, log), range(40))))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
