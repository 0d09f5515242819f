"""One region has far more customers than the rest, so one worker runs long after the other is done."""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": ["pool-uneven"], "functions": ["bill"], "words": [], "has_fix": True}

CUSTOMERS = [12, 15, 10, 12, 15, 10, 12, 1400]


def call_charges(customer):
    return sum((customer * call) % 61 * 3 for call in range(25_000))


def bill(customers):
    return sum(round(call_charges(customer) * 1.21) for customer in customers)


def main(fixed):
    jobs = [range(count) for count in CUSTOMERS]
    if fixed:
        jobs = [job[start : start + 25] for job in jobs for start in range(0, len(job), 25)]
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        return json.dumps({"turnover": sum(pool.map(bill, jobs))})


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
