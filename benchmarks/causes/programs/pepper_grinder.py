"""Healthy: two threads compress and hash blocks side by side in calls that release the GIL."""

import contextlib
import functools
import hashlib
import logging
import logging.handlers
import queue
import random
import sys
import tempfile
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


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
def watchdog(seconds):
    timer = threading.Timer(seconds, print, ("still running",), {"file": sys.stderr})
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def make_stock():
    rng = random.Random(4)
    words = [rng.randbytes(4).hex().encode() for _ in range(3000)]
    return b" ".join(rng.choices(words, k=200_000))


def grind_block(stock, number):
    packed = zlib.compress(memoryview(stock)[number:], 6)
    return len(packed), hashlib.sha256(packed).hexdigest()


def main():
    stock = make_stock()
    manifest = []
    with watchdog(30), logging_service() as log, ThreadPoolExecutor(2) as pool:
        for size, digest in pool.map(functools.partial(grind_block, stock), range(80)):
            manifest.append(size)
            log.info("%s: %d bytes", digest[:8], size)
    print(sum(manifest))


if __name__ == "__main__":
    main()
