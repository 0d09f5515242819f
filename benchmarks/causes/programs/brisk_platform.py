"""Planted: tens of thousands of microsecond tasks go through an executor one at a time."""

import multiprocessing as mp
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

EXPECTED = {"kinds": ["pool-overhead"], "functions": ["ticket_price"], "words": [], "has_fix": True}


def ticket_price(journey):
    miles, peak = journey
    return round((2.5 + miles * 0.18) * (1.4 if peak else 1.0), 2)


def main():
    journeys = [(n % 300, n % 4 == 0) for n in range(22_000)]
    options = {"chunksize": 2000} if sys.argv[1:] == ["fixed"] else {}
    with ProcessPoolExecutor(2, mp.get_context("forkserver")) as pool:
        print(f"{fmean(pool.map(ticket_price, journeys, **options)):.2f}")


if __name__ == "__main__":
    main()
