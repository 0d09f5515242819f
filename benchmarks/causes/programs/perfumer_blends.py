"""Every task is sent the whole library of essences as an argument."""

import functools
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed

EXPECTED = {
    "kinds": ["pool-overhead"],
    "functions": ["score", "main"],
    "words": ["argument"],
    "has_fix": True,
}


@functools.cache
def library():
    return {f"essence{i}": (i, i * 0.5) for i in range(50_000)}


def score(blend, essences=None):
    essences = essences or library()
    return sum(essences[f"essence{blend * i % 50_000}"][1] for i in range(5000))


def shortlist(scores):
    return sorted(scores, reverse=True)[:5]


def main(fixed):
    extra = () if fixed else (library(),)
    with ProcessPoolExecutor(2) as pool:
        futures = [pool.submit(score, blend, *extra) for blend in range(48)]
        assert shortlist(f.result() for f in as_completed(futures))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
