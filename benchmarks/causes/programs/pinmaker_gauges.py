"""Each task takes microseconds, far less than it costs to send it to the pool."""

import collections
import sys
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": ["pool-overhead"], "functions": ["gauge", "sort_tray"], "words": [], "has_fix": True}


def gauge(pin):
    return pin * 7919 % 100 < 97


def anneal(tray):
    return sum(i * tray % 3 for i in range(500_000))


def sort_tray(pool, chunk):
    return collections.Counter(pool.map(gauge, range(13_000), chunksize=chunk))


def main(fixed):
    with ProcessPoolExecutor(2) as pool:
        assert sum(pool.map(anneal, range(6)))
        counts = sort_tray(pool, 1000 if fixed else 1)
    assert counts[True] > counts[False]


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
