"""Twelve computing processes share two cores."""

import multiprocessing as mp
import os

EXPECTED = {"kinds": ["cpu-starvation"], "functions": [], "words": [], "has_fix": False}


class Cutter(mp.Process):
    def __init__(self, hides, done):
        super().__init__()
        self.hides, self.done = hides, done

    def nest(self, hide):
        return sum(i * hide % 17 for i in range(700_000))

    def run(self):
        for hide in iter(self.hides.get, None):
            self.done.put(self.nest(hide))


def main():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    hides, done = mp.SimpleQueue(), mp.SimpleQueue()
    cutters = [Cutter(hides, done) for _ in range(12)]
    for cutter in cutters:
        cutter.start()
    for hide in [*range(96), *[None] * len(cutters)]:
        hides.put(hide)
    assert sum(done.get() for _ in range(96))
    for cutter in cutters:
        cutter.join()


if __name__ == "__main__":
    main()
