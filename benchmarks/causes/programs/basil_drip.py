"""Healthy: a rate limiter deliberately lets 20 jobs a second through to a thread pool with room to spare."""

import contextlib
import functools
import logging
import logging.handlers
import queue
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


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


class Allowance:
    def __init__(self, rate):
        self.tokens = threading.Semaphore(0)
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self.refill, args=(1 / rate,))
        self.thread.start()

    def refill(self, period):
        while not self.stop.wait(period):
            self.tokens.release()

    def close(self):
        self.stop.set()
        self.thread.join()


def water_pot(allowance, log, pot):
    allowance.tokens.acquire()
    log.info("pot %d", pot)
    return mix(20_000, pot)


def main():
    with logging_service() as log, contextlib.closing(Allowance(20)) as quota, ThreadPoolExecutor(3) as pool:
        print(sum(pool.map(functools.partial(water_pot, quota, log), range(60))))


if __name__ == "__main__":
    main()
