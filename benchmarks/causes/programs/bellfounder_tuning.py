"""One step in thirty recomputes the whole table of partials and takes dozens of times as long."""

import sys

import forksafe_prof

EXPECTED = {"kinds": ["slow-steps"], "functions": ["reconcile", "note"], "words": [], "has_fix": True}


class Lathe:
    def __init__(self, samples):
        self.samples = samples
        self.cuts = []
        self.reference = 0

    def shave(self, cut):
        return sum(i * cut % 5 for i in range(60_000))

    def reconcile(self):
        self.reference = sum(i * i % 7 for i in range(self.samples))

    def note(self, depth):
        self.cuts.append(depth)
        if len(self.cuts) % 30 == 17:
            self.reconcile()


def main(fixed):
    lathe = Lathe(1000 if fixed else 3_200_000)
    for cut in range(180):
        forksafe_prof.step()
        lathe.note(lathe.shave(cut))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
