"""A flat script takes the median of the whole reference column again for every batch."""

import multiprocessing
import sys

import numpy as np

EXPECTED = {"kinds": ["hot-spot"], "functions": ["<module>"], "words": [], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]

rng = np.random.default_rng(4)
reference = rng.lognormal(size=1_000_000)
centre = np.median(reference)

with multiprocessing.get_context("fork").Pool(2) as pool:
    sensors = pool.map(np.random.default_rng, range(4))

flagged = []
for batch in range(130):
    readings = sensors[batch % 4].lognormal(size=120_000)
    if not FIXED:
        centre = np.median(reference)
    ratio = np.log(readings / centre)
    flagged.append(int((np.abs(ratio) > 3).sum()))

counts, edges = np.histogram(reference, bins=200)
assert counts.sum() == len(reference) and sum(flagged) > 0
