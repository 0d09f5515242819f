"""The whole lexicon is pickled and sent with every task."""

import random
import re
import sys
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {
    "kinds": ["pool-overhead"],
    "functions": ["score_review", "main"],
    "words": ["argument"],
    "has_fix": True,
}
FIXED = sys.argv[1:] == ["fixed"]

LEXICON = {f"w{n}": (n % 11 - 5) / 5 for n in range(60_000)}


def score_review(seed, lexicon=LEXICON):
    rng = random.Random(seed)
    text = " ".join(f"w{rng.randrange(70_000)}" for _ in range(7000))
    return sum(lexicon.get(word, 0) for word in re.findall(r"\w+", text))


def main():
    with ProcessPoolExecutor(2) as pool:
        if FIXED:
            futures = [pool.submit(score_review, n) for n in range(90)]
        else:
            futures = [pool.submit(score_review, n, LEXICON) for n in range(90)]
        ranking = sorted(future.result() for future in futures)
    assert len(ranking) == 90


if __name__ == "__main__":
    main()
