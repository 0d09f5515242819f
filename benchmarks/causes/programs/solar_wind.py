"""Pure Python fuzzy matching runs on a pool of threads, which queue for the GIL."""

import random
import sys
from multiprocessing.pool import Pool, ThreadPool

EXPECTED = {
    "kinds": ["gil-contention"],
    "functions": ["distance", "best_match"],
    "words": [],
    "has_fix": True,
}
FIXED = sys.argv[1:] == ["fixed"]

rng = random.Random(3)
STREETS = ["".join(rng.choices("aeioulnrst", k=16)) for _ in range(20_000)]


def distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        new = [i]
        for j, y in enumerate(b):
            new.append(min(row[j] + (x != y), row[j + 1] + 1, new[j] + 1))
        row = new
    return row[-1]


def best_match(typed):
    return min(STREETS[:400], key=lambda street: distance(typed, street))


if __name__ == "__main__":
    typed = [street[:7] + street[8:] for street in STREETS[:140]]
    with (Pool if FIXED else ThreadPool)(4) as pool:
        matches = pool.map(best_match, typed, chunksize=2)
    assert matches == STREETS[:140]
