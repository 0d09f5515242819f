"""Nothing is wrong: steps differ in length because the courses do, and none stands out."""

import collections
import random

import forksafe_prof

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


class Floor:
    def __init__(self):
        self.laid = collections.deque(maxlen=10)

    def nip(self, tiles):
        return sum(i * i % 7 for i in range(tiles))

    def bed(self, tiles):
        return sum(i * 3 % 11 for i in range(tiles))

    def grout(self, tiles):
        return sum(i * 5 % 13 for i in range(tiles))


def main():
    floor, rng = Floor(), random.Random(4)
    for _ in range(100):
        forksafe_prof.step()
        tiles = rng.randrange(60_000, 140_000)
        floor.laid.append(floor.nip(tiles) + floor.bed(tiles) + floor.grout(tiles))


if __name__ == "__main__":
    main()
