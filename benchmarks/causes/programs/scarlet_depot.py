"""Planted: one task per depot, and one depot is far bigger than all the others together."""

import multiprocessing as mp
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, wait

EXPECTED = {"kinds": ["pool-uneven"], "functions": ["audit", "mileage"], "words": [], "has_fix": True}

FLEETS = {f"depot-{n}": 6 for n in range(14)} | {"central": 520}


def mileage(engine):
    miles = 0
    for trip in range(80_000):
        miles += (trip * engine) % 97
    return miles


def audit(depot, engines):
    return depot, sum(mileage(engine) for engine in engines)


def jobs(size):
    for depot, count in FLEETS.items():
        for start in range(0, count, size):
            yield depot, range(start, min(start + size, count))


def main():
    size = 6 if sys.argv[1:] == ["fixed"] else 1000
    totals = Counter()
    with ProcessPoolExecutor(2, mp.get_context("spawn")) as pool:
        done, _ = wait([pool.submit(audit, *job) for job in jobs(size)])
    for future in done:
        depot, miles = future.result()
        totals[depot] += miles
    print(totals.most_common(1))


if __name__ == "__main__":
    main()
