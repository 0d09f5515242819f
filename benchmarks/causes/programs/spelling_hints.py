"""Pure Python work is spread over threads, which queue for the GIL."""

import random
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

EXPECTED = {"kinds": ["gil-contention"], "functions": ["distance", "suggest"], "words": [], "has_fix": True}


def distance(left, right):
    row = list(range(len(right) + 1))
    for i, a in enumerate(left, 1):
        above, row = row, [i]
        for j, b in enumerate(right):
            row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def words(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices("etaoinshr", k=12)) for _ in range(count)]


def suggest(word):
    return min(words(0, 800), key=lambda known: distance(word, known))


def main(fixed):
    with ProcessPoolExecutor(2) if fixed else ThreadPoolExecutor(4) as pool:
        return list(pool.map(suggest, words(1, 76)))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
