"""Each of four workers lets BLAS start a thread for every core."""

import multiprocessing
import os
import sys

EXPECTED = {"kinds": ["cpu-starvation"], "functions": ["fit_fold"], "words": [], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]

if FIXED:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
else:
    os.environ["OPENBLAS_NUM_THREADS"] = str(os.cpu_count())

import numpy as np  # noqa: E402


def make_data(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2000, 200))
    return x, x[:, :5].sum(axis=1) + rng.normal(size=2000)


def fit_fold(seed):
    x, y = make_data(seed)
    errors = []
    for alpha in (0.1, 1, 10):
        weights = np.linalg.solve(x.T @ x + alpha * np.eye(200), x.T @ y)
        errors.append(float(np.mean((x @ weights - y) ** 2)))
    return min(errors)


if __name__ == "__main__":
    baseline = np.mean([make_data(seed)[1].var() for seed in range(40)])
    with multiprocessing.Pool(2 if FIXED else 4) as pool:
        scores = pool.map(fit_fold, range(16), chunksize=1)
    assert max(scores) < baseline
