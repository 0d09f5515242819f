"""Each spawned worker loads a model before its first task."""

import multiprocessing
import sys
import time


def load_model(is_slow):
    for _ in range(20 if is_slow else 0):
        time.sleep(0.05)


def predict(item):
    time.sleep(0.1)


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(2, load_model, ["--planted" in sys.argv]) as pool:
        pool.map(predict, range(16), chunksize=1)
