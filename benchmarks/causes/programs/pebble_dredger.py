"""Planted: a training loop waits for a single loader process that reads its samples slowly."""

import multiprocessing as mp
import os
import sys
import time

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np

try:
    import forksafe_prof
except ImportError:
    forksafe_prof = None

EXPECTED = {
    "kinds": ["input-starvation"],
    "functions": ["sounding", "gather_batches"],
    "words": [],
    "has_fix": True,
}

BATCHES = 96


def sounding(index):
    time.sleep(0.004)  # stands for remote storage
    return np.random.default_rng(index).normal(size=128)


def gather_batches(numbers, out):
    for number in numbers:
        out.put(np.stack([sounding(number * 8 + n) for n in range(8)]))


class Loader:
    def __init__(self, workers):
        self.workers = workers

    def __iter__(self):
        context = mp.get_context("fork")
        ready = context.Queue(6)
        crew = [
            context.Process(target=gather_batches, args=(range(n, BATCHES, self.workers), ready))
            for n in range(self.workers)
        ]
        for process in crew:
            process.start()
        for _ in range(BATCHES):
            yield ready.get()
        for process in crew:
            process.join()


def update(weights, batch):
    for _ in range(100):
        error = np.tanh(batch @ weights) - np.tanh(batch)
        weights -= 0.001 * batch.T @ error
    return float((error**2).mean())


def main():
    weights = np.zeros((128, 128))
    for batch in Loader(6 if sys.argv[1:] == ["fixed"] else 1):
        loss = update(weights, batch)
        if forksafe_prof:
            forksafe_prof.step()
    print(f"loss {loss:.3f}")


if __name__ == "__main__":
    main()
