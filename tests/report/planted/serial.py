"""The parent merges each round's results while its pool has nothing to do."""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor


def score(item):
    time.sleep(0.1)


def merge_scores():
    for _ in range(10 if "--planted" in sys.argv else 0):
        time.sleep(0.04)


if __name__ == "__main__":
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        for _ in range(3 if "--planted" in sys.argv else 11):
            list(pool.map(score, range(6)))
            merge_scores()
