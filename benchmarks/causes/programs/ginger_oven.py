"""Planted: maxtasksperchild=1 spawns a new interpreter and reruns the initializer for every short task."""

import contextlib
import hashlib
import logging
import logging.handlers
import multiprocessing
import queue
import sys
import tempfile

EXPECTED = {
    "kinds": ["worker-start-up"],
    "functions": ["load_recipes", "bake_tray"],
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


RECIPES = {}


def load_recipes():
    for number in range(60_000):
        RECIPES[number] = hashlib.sha1(str(number).encode()).hexdigest()


def bake_tray(tray):
    return mix(200_000, int(RECIPES[tray][:5], 16))


def main(fixed):
    context = multiprocessing.get_context("spawn")
    total = 0
    with (
        logging_service() as log,
        context.Pool(2, initializer=load_recipes, maxtasksperchild=None if fixed else 1) as pool,
    ):
        for code in pool.imap(bake_tray, range(32)):
            total += code
            log.info("tray %d", code)
    print(total)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
