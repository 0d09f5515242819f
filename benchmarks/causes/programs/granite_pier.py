"""Planted: a cache keeps its one lock, through a decorator, during the slow look-up on a miss."""

import functools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

EXPECTED = {
    "kinds": ["lock-contention"],
    "functions": ["particulars", "ask_registry"],
    "words": [],
    "has_fix": True,
}


def guarded(method):
    @functools.wraps(method)
    def wrapper(self, *args):
        with self.guard:
            return method(self, *args)

    return wrapper


def ask_registry(number):
    time.sleep(0.02)  # stands for a remote call
    return {"imo": number, "draught": 5 + number % 11}


class VesselBook:
    def __init__(self):
        self.guard = threading.RLock()
        self.entries = {}

    @guarded
    def particulars(self, number):
        if number not in self.entries:
            self.entries[number] = ask_registry(number)
        return self.entries[number]

    def particulars_v2(self, number):
        entry = self.entries.get(number) or ask_registry(number)
        with self.guard:
            return self.entries.setdefault(number, entry)


def assign_berth(look_up, number):
    draught = look_up(number)["draught"]
    return min(range(200), key=lambda berth: abs(berth % 19 - draught))


def main():
    book = VesselBook()
    look_up = book.particulars_v2 if sys.argv[1:] == ["fixed"] else book.particulars
    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(assign_berth, look_up, n % 150) for n in range(220)]
        print(sum(future.result() for future in as_completed(futures)))


if __name__ == "__main__":
    main()
