"""Between rounds the parent reviews the scores alone, while the pool waits."""

import multiprocessing as mp
import sys
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": ["pool-idle"], "functions": ["review"], "words": [], "has_fix": True}


class Cellar:
    def __init__(self, depth):
        self.depth = depth
        self.target = 3

    def propose(self):
        return [self.target + i for i in range(8)]

    def review(self, scores):
        best = max(scores)
        self.target = sum(i * best % 7 for i in range(self.depth)) % 50


def taste(blend):
    return sum(i * blend % 11 for i in range(180_000))


def main(fixed):
    cellar = Cellar(1000 if fixed else 2_800_000)
    with ProcessPoolExecutor(2, mp_context=mp.get_context("forkserver")) as pool:
        for _ in range(8):
            cellar.review(list(pool.map(taste, cellar.propose())))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
