"""Nothing is wrong: even tasks of a good size, with small arguments and results, keep two workers busy."""

import collections
import itertools
import multiprocessing
import random
import re

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}

WORDS = ["good", "bad", "fast", "late", "cheap", "broken", "lovely", "fine"]


def load(shop):
    return " ".join(random.Random(shop).choices(WORDS, k=100_000))


def split(text):
    return re.findall(r"\w+", text)


def pairs(words):
    return collections.Counter(itertools.pairwise(words)).most_common(3)


def mood(words):
    return sum(1 if word.startswith(("g", "f")) else -1 for word in words)


def analyse(shop):
    words = split(load(shop))
    return pairs(words), mood(words)


def main():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return list(pool.imap_unordered(analyse, range(88)))


if __name__ == "__main__":
    main()
