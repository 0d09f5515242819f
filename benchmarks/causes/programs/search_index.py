"""Between rounds the parent merges on its own, slowly, while the pool's workers wait."""

import collections
import itertools
import multiprocessing
import random
import sys

EXPECTED = {"kinds": ["pool-idle"], "functions": ["merge"], "words": [], "has_fix": True}


def tokenise(document):
    rng = random.Random(document)
    text = " ".join(f"w{rng.randrange(9_000):04}" for _ in range(22_000))
    return [word for word, _ in collections.Counter(text.split()).most_common(1_400)]


def merge(vocabulary, parts, fixed):
    if fixed:
        return list(dict.fromkeys(itertools.chain(vocabulary, *parts)))
    for part in parts:
        for word in part:
            if word not in vocabulary:
                vocabulary.append(word)
    return vocabulary


def main(fixed):
    vocabulary = []
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for shelf in range(4):
            parts = pool.map(tokenise, range(shelf * 8, shelf * 8 + 8))
            vocabulary = merge(vocabulary, parts, fixed)
    return vocabulary


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
