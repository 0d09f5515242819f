"""The whole catalogue is sent to the pool with every task."""

import hashlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": ["pool-overhead"], "functions": ["total"], "words": ["argument"], "has_fix": True}


def load_catalogue():
    return {f"sku-{i}": 100 + i % 900 for i in range(80_000)}


def basket(number):
    return [f"sku-{(number * 131 + i * 17) % 80_000}" for i in range(40)]


def total(items, prices):
    cents = sum(prices[item] for item in items)
    return cents, hashlib.pbkdf2_hmac("sha256", str(cents).encode(), b"receipt", 4_000)


def main(fixed):
    catalogue = load_catalogue()
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        futures = []
        for number in range(110):
            items = basket(number)
            prices = {item: catalogue[item] for item in items} if fixed else catalogue
            futures.append(pool.submit(total, items, prices))
        return [future.result() for future in futures]


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
