"""Between generations the parent deep-copies the population for every child, while the pool waits."""

import copy
import math
import random
import sys
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": ["pool-idle", "hot-spot"], "functions": ["breed"], "words": [], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]


def fitness(design):
    genes = design["genes"]
    return sum(math.sin(genes[n % 60] * n) for n in range(6000))


class Search:
    def __init__(self):
        self.rng = random.Random(5)
        self.population = [{"genes": [self.rng.random() for _ in range(60)]} for _ in range(64)]

    def breed(self, ranked):
        children = []
        for _ in ranked:
            pick = self.rng.randrange(8)
            child = copy.deepcopy(ranked[pick]) if FIXED else copy.deepcopy(ranked)[pick]
            child["genes"][self.rng.randrange(60)] = self.rng.random()
            children.append(child)
        return children

    def run(self, pool):
        for _ in range(20):
            scores = list(pool.map(fitness, self.population, chunksize=8))
            order = sorted(range(64), key=lambda n: -scores[n])
            self.population = self.breed([self.population[n] for n in order])


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        Search().run(pool)
