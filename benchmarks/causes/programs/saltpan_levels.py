"""Nothing is wrong: a cache fills in the first steps and then keeps its size."""

import collections
import functools
import time
import zlib

import forksafe_prof

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


@functools.lru_cache(maxsize=16)
def chart(pan):
    return bytes([pan % 255 + 1]) * 1_000_000


def salinity(pan):
    return zlib.crc32(chart(pan))


def evaporation(pan):
    return sum(i * pan % 7 for i in range(40_000))


def main():
    levels = collections.deque(maxlen=50)
    for pan in range(220):
        forksafe_prof.step()
        levels.append(salinity(pan) + evaporation(pan))
        time.sleep(0.008)


if __name__ == "__main__":
    main()
