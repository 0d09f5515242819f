"""Healthy: two ranks do equal shares of a wave model and meet at a Barrier after each round."""

import multiprocessing as mp
import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def spread(water):
    return (np.roll(water, 1, 0) + np.roll(water, -1, 0) + np.roll(water, 1, 1) + np.roll(water, -1, 1)) / 4


def drive(water):
    return water + 0.01 * np.sqrt(np.abs(water)) - 0.02 * np.tanh(water)


def basin(rank, barrier, levels):
    water = np.random.default_rng(rank).random((100, 100))
    for _ in range(20):
        for _ in range(480):
            water = drive(spread(water))
        levels[rank] = water.mean()
        barrier.wait()


def main():
    context = mp.get_context("fork")
    barrier, levels = context.Barrier(2), context.Array("d", 2)
    ranks = [context.Process(target=basin, args=(rank, barrier, levels)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    print([round(level, 3) for level in levels])


if __name__ == "__main__":
    main()
