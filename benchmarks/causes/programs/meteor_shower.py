"""Every fortieth step saves the weights as gzipped JSON, which takes far longer than a step."""

import gzip
import json
import os
import sys
import tempfile

import numpy as np

import forksafe_prof

EXPECTED = {"kinds": ["slow-steps"], "functions": ["snapshot"], "words": [], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]


class Embeddings:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.table = self.rng.normal(size=(4000, 32))

    def update(self):
        rows = self.rng.integers(4000, size=2000)
        noise = self.rng.normal(size=(2000, 32))
        self.table[rows] -= 0.01 * np.tanh(self.table[rows] + noise)

    def snapshot(self, path):
        if FIXED:
            np.save(path, self.table)
            return
        with gzip.open(path, "wt") as out:
            out.write(json.dumps(self.table.tolist()))


if __name__ == "__main__":
    model = Embeddings()
    with tempfile.TemporaryDirectory() as folder:
        for n in range(1, 180):
            forksafe_prof.step()
            model.update()
            if n % 40 == 0:
                model.snapshot(os.path.join(folder, f"model-{n}"))
