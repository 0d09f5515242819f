"""Each instrument gets a new pool, whose workers build the same table before they do any work."""

import multiprocessing as mp
import sys

EXPECTED = {"kinds": ["worker-start-up"], "functions": ["prepare", "voice_all"], "words": [], "has_fix": True}

MODES = []


def prepare():
    MODES.extend(sum(i * mode % 7 for i in range(28_000)) for mode in range(100))


def tap(plate):
    return sum(MODES[i % 100] * plate % 5 for i in range(40_000))


def open_bench():
    return mp.get_context("spawn").Pool(2, initializer=prepare)


def voice_all(instruments):
    with open_bench() as pool:
        return [max(pool.map(tap, range(first, first + 8))) for first in instruments]


def main(fixed):
    orders = [range(7)] if fixed else [[i] for i in range(7)]
    assert sum(len(voice_all(order)) for order in orders) == 7


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
