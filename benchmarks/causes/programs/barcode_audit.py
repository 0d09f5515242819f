"""Each task takes microseconds, far less than it costs to pass it to the pool."""

import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": ["pool-overhead"], "functions": ["verify"], "words": [], "has_fix": True}


def barcodes():
    rng = random.Random(3)
    return [str(rng.randrange(10**12, 10**13)) for _ in range(17_000)]


def verify(code):
    return sum(int(digit) * (3 if i % 2 else 1) for i, digit in enumerate(code)) % 10 == 0


def report(codes, verdicts):
    return "\n".join(code for code, good in zip(codes, verdicts, strict=True) if not good)


def main(fixed):
    codes = barcodes()
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        verdicts = list(pool.map(verify, codes, chunksize=1_000 if fixed else 1))
    return report(codes, verdicts)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
