"""Planted: pool workers test each label against a growing list, which is quadratic."""

import contextlib
import logging
import logging.handlers
import multiprocessing
import queue
import random
import sys
import tempfile
import zlib
from concurrent.futures import ProcessPoolExecutor, as_completed

EXPECTED = {"kinds": ["hot-spot"], "functions": ["admit_labels"], "words": [], "has_fix": True}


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


def make_labels(seed):
    rng = random.Random(seed)
    return [f"lot-{rng.randrange(40_000):06d}" for _ in range(8000)]


def admit_labels(labels, fixed):
    if fixed:
        return list(dict.fromkeys(labels))
    kept = []
    for label in labels:
        if label not in kept:
            kept.append(label)
    return kept


def handle_delivery(seed, fixed):
    kept = admit_labels(make_labels(seed), fixed)
    return seed, len(kept), zlib.crc32(",".join(sorted(kept)).encode())


def main(fixed):
    context = multiprocessing.get_context("forkserver")
    totals = {}
    with logging_service() as log, ProcessPoolExecutor(2, mp_context=context) as pool:
        futures = [pool.submit(handle_delivery, seed, fixed) for seed in range(20)]
        for future in as_completed(futures):
            seed, count, digest = future.result()
            totals[seed] = count
            log.info("delivery %d: %d labels, %08x", seed, count, digest)
    print(sum(totals.values()))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
