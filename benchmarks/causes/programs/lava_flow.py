"""Workers send back every simulated path, though the parent only wants each one's last value."""

import sys
from multiprocessing import Pool

import numpy as np

EXPECTED = {"kinds": ["pool-overhead"], "functions": ["simulate"], "words": ["result"], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]


def simulate(seed):
    rng = np.random.default_rng(seed)
    paths = rng.random((2000, 1000))
    paths -= 0.5
    np.cumsum(paths, axis=1, out=paths)
    return paths[:, -1:] if FIXED else paths


if __name__ == "__main__":
    market = np.sort(np.random.default_rng(1).normal(scale=9, size=3_000_000))
    closing = []
    with Pool(2) as pool:
        for paths in pool.imap_unordered(simulate, range(44)):
            closing.extend(paths[:, -1].tolist())
    value_at_risk = np.quantile(closing, 0.01)
    assert market[0] < value_at_risk < 0
