"""Planted: every fortieth step a callback pickles the whole state through gzip at its highest level."""

import gzip
import pickle
import random
import sys
import tempfile
from pathlib import Path

try:
    import forksafe_prof
except ImportError:
    forksafe_prof = None

EXPECTED = {"kinds": ["slow-steps"], "functions": ["keep_copy"], "words": [], "has_fix": True}


class Network:
    def __init__(self):
        rng = random.Random(2)
        self.aspects = [rng.randrange(4) for _ in range(130_000)]

    def advance(self, tick):
        aspects = self.aspects
        start = tick * 997 % 80_000
        for block in range(start, start + 50_000):
            aspects[block] = (aspects[block] + aspects[block + 1] + tick) % 4


class Archivist:
    def __init__(self, folder, level):
        self.path, self.level = Path(folder, "state.gz"), level

    def __call__(self, tick, network):
        if tick % 40 == 39:
            self.keep_copy(network)

    def keep_copy(self, network):
        with gzip.open(self.path, "wb", compresslevel=self.level) as handle:
            pickle.dump(network.aspects, handle)


def simulate(network, callbacks):
    for tick in range(240):
        network.advance(tick)
        for callback in callbacks:
            callback(tick, network)
        if forksafe_prof:
            forksafe_prof.step()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        line = Network()
        simulate(line, [Archivist(scratch, 1 if sys.argv[1:] == ["fixed"] else 9)])
        print(sum(line.aspects))
