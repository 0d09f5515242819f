"""Healthy: mildly uneven tasks keep both workers of a pool busy to the end."""

import contextlib
import functools
import logging
import logging.handlers
import multiprocessing
import queue
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed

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


def retry(attempts):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args):
            for attempt in range(attempts - 1):
                try:
                    return function(*args)
                except OSError:
                    time.sleep(0.05 * 2**attempt)
            return function(*args)

        return wrapper

    return decorate


@retry(2)
def shake_tree(size):
    return mix(size, size)


def main():
    rng = random.Random(8)
    sizes = [rng.randrange(600_000, 1_400_000) for _ in range(72)]
    context = multiprocessing.get_context("spawn")
    yields = []
    with logging_service() as log, ProcessPoolExecutor(2, mp_context=context) as pool:
        for future in as_completed([pool.submit(shake_tree, size) for size in sizes]):
            yields.append(future.result())
            log.info("%d of %d", len(yields), len(sizes))
    print(statistics.median(yields))


if __name__ == "__main__":
    main()
