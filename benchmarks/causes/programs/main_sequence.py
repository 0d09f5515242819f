"""Nothing is wrong: a bootstrap on two workers with one BLAS thread each."""

import os
from concurrent.futures import ProcessPoolExecutor

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}

rng = np.random.default_rng(8)
X = rng.normal(size=(20_000, 12))
y = X.sum(axis=1) + rng.normal(size=20_000)


def replicate(seed):
    draw = np.random.default_rng(seed)
    rows = draw.integers(len(y), size=len(y))
    x, target = X[rows], y[rows]
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    beta = np.linalg.solve(x.T @ x, x.T @ target)
    spread = np.quantile(target - x @ beta, [0.05, 0.5, 0.95])
    return np.concatenate([beta, spread])


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        estimates = np.array(list(pool.map(replicate, range(360), chunksize=6)))
    low, high = np.quantile(estimates, [0.025, 0.975], axis=0)
    assert (low < high).all()
