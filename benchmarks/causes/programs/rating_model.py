"""Every 25th step writes a heavily compressed checkpoint and takes far longer than the rest."""

import lzma
import os
import pickle
import random
import sys
import tempfile

import forksafe_prof

EXPECTED = {"kinds": ["slow-steps"], "functions": ["snapshot"], "words": [], "has_fix": True}


def batch(rng, size):
    return [(rng.randrange(size), rng.random() * 5) for _ in range(8_000)]


def update(weights, ratings):
    for item, rating in ratings:
        weights[item] += 0.05 * (rating - weights[item])


def snapshot(weights, path, fixed):
    data = pickle.dumps(weights)
    with open(path, "wb") as file:
        file.write(data if fixed else lzma.compress(data))


def main(fixed):
    rng = random.Random(0)
    weights = [rng.random() for _ in range(90_000)]
    with tempfile.TemporaryDirectory() as folder:
        for number in range(1, 151):
            forksafe_prof.step()
            update(weights, batch(rng, len(weights)))
            if number % 25 == 0:
                snapshot(weights, os.path.join(folder, "model.bin"), fixed)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
