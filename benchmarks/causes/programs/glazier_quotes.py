"""A background thread holds the price list's RLock while it fetches new prices, so quotes wait."""

import functools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": ["lock-contention"], "functions": ["refresh", "rate"], "words": [], "has_fix": True}


class PriceList:
    def __init__(self):
        self.guard = threading.RLock()
        self.rates = self.fetch()

    def fetch(self):
        time.sleep(0.12)
        return {mm: mm * 11.5 for mm in range(3, 13)}

    def refresh(self, stop, swap):
        while not stop.wait(0.04):
            rates = self.fetch() if swap else None
            with self.guard:
                self.rates = rates or self.fetch()

    def rate(self, mm):
        with self.guard:
            return self.rates[mm]


def answer(prices, customer):
    time.sleep(0.005)
    return prices.rate(3 + customer % 10) * 1.2


def main(fixed):
    prices, stop = PriceList(), threading.Event()
    updater = threading.Thread(target=prices.refresh, args=(stop, fixed))
    updater.start()
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(functools.partial(answer, prices), range(450)))
    stop.set()
    updater.join()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
