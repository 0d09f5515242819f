"""Planted: a fresh spawn pool, with an expensive initializer, is started for every small batch."""

import multiprocessing as mp
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

EXPECTED = {
    "kinds": ["worker-start-up"],
    "functions": ["learn_rules", "hire_crew", "work_shift"],
    "words": [],
    "has_fix": True,
}

RULES = []


def learn_rules():
    RULES.extend(re.compile(rf"(?:tow|push)\s+job-{n}\b\s+(\w+)\s+to\s+berth\s+(\d+)") for n in range(900))


def classify(number):
    orders = [f"tow job-{number * 20 + n} barge to berth {n}" for n in range(20)]
    return sum(1 for order in orders for rule in RULES if rule.match(order))


def hire_crew():
    return ProcessPoolExecutor(2, mp.get_context("spawn"), learn_rules)


def work_shift(shift, crew):
    with nullcontext(crew) if crew else hire_crew() as pool:
        return sum(pool.map(classify, range(shift * 4, shift * 4 + 4)))


def main():
    with hire_crew() if sys.argv[1:] == ["fixed"] else nullcontext() as crew:
        print(sum(work_shift(shift, crew) for shift in range(12)))


if __name__ == "__main__":
    main()
