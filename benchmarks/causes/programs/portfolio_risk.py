"""Each pool worker starts a BLAS thread for every core, so there are more threads than cores."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

EXPECTED = {
    "kinds": ["cpu-starvation"],
    "functions": [],
    "words": ["BLAS", "native", "OMP_NUM_THREADS"],
    "has_fix": True,
}


def returns(seed):
    return np.random.default_rng(seed).normal(size=(200, 200))


def exposure(seed):
    history = returns(seed)
    weights = np.eye(200)
    for _ in range(20):
        weights = history @ weights
        weights /= np.abs(weights).max()
    return float(weights.trace())


def main(fixed):
    cores = len(os.sched_getaffinity(0))
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = "1" if fixed else str(cores)
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        return sorted(pool.map(exposure, range(40)))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
