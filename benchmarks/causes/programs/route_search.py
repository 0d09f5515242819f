"""Two processes score their routes while they hold the lock of the shared best score."""

import multiprocessing
import random
import sys

EXPECTED = {"kinds": ["lock-contention"], "functions": ["consider"], "words": [], "has_fix": True}


def propose(rng):
    return [(rng.random(), rng.random()) for _ in range(300)]


def score(route):
    return sum(abs(x - u) + abs(y - v) for x, y in route for u, v in route)


def consider(best, route, fixed):
    value = score(route) if fixed else None
    with best.get_lock():
        best.value = min(best.value, value or score(route))


def explore(seed, best, fixed):
    rng = random.Random(seed)
    for _ in range(150):
        consider(best, propose(rng), fixed)


def main(fixed):
    context = multiprocessing.get_context("spawn")
    best = context.Value("d", float("inf"))
    searchers = [context.Process(target=explore, args=(seed, best, fixed)) for seed in range(2)]
    for searcher in searchers:
        searcher.start()
    for searcher in searchers:
        searcher.join()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
