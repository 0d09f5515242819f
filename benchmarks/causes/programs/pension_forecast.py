"""Sixteen computing workers share a machine of two cores."""

import multiprocessing
import random
import statistics

EXPECTED = {"kinds": ["cpu-starvation"], "functions": [], "words": [], "has_fix": False}


def lifetime(rng):
    savings = 0.0
    for _ in range(480):
        savings = savings * (1 + rng.gauss(0.003, 0.02)) + 300
    return savings


def cohort(seed):
    rng = random.Random(seed)
    return statistics.median(lifetime(rng) for _ in range(320))


def table(medians):
    return "\n".join(f"{1960 + i},{value:.0f}" for i, value in enumerate(medians))


def main():
    with multiprocessing.get_context("fork").Pool(16) as pool:
        return table(pool.map(cohort, range(64), chunksize=1))


if __name__ == "__main__":
    main()
