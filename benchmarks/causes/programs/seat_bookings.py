"""Pool workers hold the seat counter's lock while they wait for a card payment."""

import hashlib
import itertools
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": ["lock-contention"], "functions": ["book"], "words": [], "has_fix": True}

SHARED = {}


def connect(lock, sold):
    SHARED.update(lock=lock, sold=sold)


def charge(customer):
    time.sleep(0.015)
    return customer


def book(customer, fixed):
    with SHARED["lock"]:
        SHARED["sold"].value += 1
        seat = SHARED["sold"].value
        if not fixed:
            charge(customer)
    if fixed:
        charge(customer)
    return ticket(customer, seat)


def ticket(customer, seat):
    return hashlib.sha256(f"{customer}/{seat}".encode() * 20_000).hexdigest()


def main(fixed):
    context = multiprocessing.get_context("fork")
    shared = (context.Lock(), context.RawValue("i", 0))
    with ProcessPoolExecutor(4, context, connect, shared) as pool:
        return list(pool.map(book, range(180), itertools.repeat(fixed)))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
