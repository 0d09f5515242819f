"""Planted: workers look up a manager's dict once per wagon, a round trip each time."""

import multiprocessing as mp
import sys
from functools import partial

EXPECTED = {
    "kinds": ["pool-overhead"],
    "functions": ["bill_train"],
    "words": ["manager", "proxy"],
    "has_fix": True,
}


def axle_charge(wagon):
    return sum((wagon + axle) % 7 for axle in range(8))


def bill_train(rates, train):
    total = 0
    for wagon in range(4000):
        total += rates[(train + wagon) % 50] * axle_charge(wagon)
    return total


def main():
    context = mp.get_context("fork")
    with context.Manager() as manager, context.Pool(2) as pool:
        rates = manager.dict({goods: 3 + goods % 9 for goods in range(50)})
        if sys.argv[1:] == ["fixed"]:
            rates = rates.copy()
        print(sum(pool.map(partial(bill_train, rates), range(24))))


if __name__ == "__main__":
    main()
