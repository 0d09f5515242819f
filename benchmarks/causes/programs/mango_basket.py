"""Planted: the stepping loop waits for one loader process that fetches its portions one after another."""

import functools
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

try:
    import forksafe_prof
except ImportError:
    forksafe_prof = None

EXPECTED = {
    "kinds": ["input-starvation"],
    "functions": ["fetch_portion", "fill_baskets"],
    "words": [],
    "has_fix": True,
}


def mark_step():
    if forksafe_prof is not None:
        forksafe_prof.step()


def mix(rounds, seed):
    value = seed
    for n in range(rounds):
        value = (value * 31 + n) % 1_000_003
    return value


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


class Heartbeat(threading.Thread):
    def __init__(self):
        super().__init__(name="heartbeat", daemon=True)
        self.finished = threading.Event()
        self.last_seen = time.time()

    def run(self):
        while not self.finished.wait(0.25):
            self.last_seen = time.time()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc):
        self.finished.set()
        self.join()


@retry(3)
def fetch_portion(key):
    time.sleep(0.009)
    return key * 13 % 101


def fill_baskets(outbox, fixed):
    with ThreadPoolExecutor(4) as pool:
        apply = pool.map if fixed else map
        for basket in range(80):
            outbox.put(list(apply(fetch_portion, range(basket * 4, basket * 4 + 4))))
    outbox.put(None)


def update_model(model, basket):
    return mix(100_000, model + sum(basket))


def main(fixed):
    context = multiprocessing.get_context("forkserver")
    baskets = context.Queue(4)
    loader = context.Process(target=fill_baskets, args=(baskets, fixed))
    loader.start()
    model = 0
    with Heartbeat():
        while (basket := baskets.get()) is not None:
            model = update_model(model, basket)
            mark_step()
    loader.join()
    print(model)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
