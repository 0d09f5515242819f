"""Workers read a manager's dict once for every spoke, where one copy would do."""

import functools
import multiprocessing as mp
import sys
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": ["pool-overhead"], "functions": ["inspect_batch"], "words": ["manager"], "has_fix": True}


def measure(spoke):
    return sum(i * spoke % 3 for i in range(40))


def inspect_batch(limits, local, batch):
    if local:
        limits = limits.copy()
    passed = 0
    for spoke in range(batch * 5000, (batch + 1) * 5000):
        passed += measure(spoke) <= limits[spoke % 16]
    return passed


def main(fixed):
    with mp.Manager() as manager:
        limits = manager.dict({size: 30 + size for size in range(16)})
        with ProcessPoolExecutor(2) as pool:
            task = functools.partial(inspect_batch, limits, fixed)
            assert sum(pool.map(task, range(12)))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
