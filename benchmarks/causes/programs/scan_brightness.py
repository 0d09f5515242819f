"""Workers send back whole images, of which the parent needs only one number."""

import functools
import multiprocessing
import random
import sys

EXPECTED = {"kinds": ["pool-overhead"], "functions": ["develop"], "words": ["result"], "has_fix": True}


def exposure(number):
    return random.Random(number).randbytes(4096)


def brightness(image):
    sample = image[::4099]
    return sum(sample) / len(sample)


def develop(number, fixed):
    line = exposure(number).translate(bytes(min(255, value + 20) for value in range(256)))
    image = line * 3000
    return brightness(image) if fixed else image


def main(fixed):
    levels = []
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for answer in pool.imap(functools.partial(develop, fixed=fixed), range(80)):
            levels.append(answer if fixed else brightness(answer))
    return max(levels)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
