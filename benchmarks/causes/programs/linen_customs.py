"""Planted: between short parallel rounds the parent fuzzy-matches every name itself as the pool idles."""

import difflib
import multiprocessing as mp
import random
import string
import sys
import zlib

EXPECTED = {"kinds": ["pool-idle"], "functions": ["match_consignee"], "words": [], "has_fix": True}


def invent_name(seed):
    return "".join(random.Random(seed).choices(string.ascii_lowercase[:12], k=18))


TRADERS = [invent_name(n) for n in range(220)]


def read_declaration(number):
    seal = 0
    for line in range(9000):
        seal = zlib.crc32(b"%d" % line, seal)
    return TRADERS[(number + seal) % len(TRADERS)][:-2] + "co"


def match_consignee(name):
    return difflib.get_close_matches(name, TRADERS, n=1, cutoff=0.3)[0]


def main():
    fixed = sys.argv[1:] == ["fixed"]
    matched = []
    with mp.get_context("fork").Pool(2) as pool:
        for day in range(9):
            names = pool.map(read_declaration, range(day * 36, day * 36 + 36))
            if fixed:
                matched += pool.map(match_consignee, names)
            else:
                matched += [match_consignee(name) for name in names]
    print(len(matched), len(set(matched)))


if __name__ == "__main__":
    main()
