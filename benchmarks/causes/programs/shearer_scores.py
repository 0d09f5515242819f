"""Nothing is wrong: two processes share a lock, but hold it only to add to a total."""

import multiprocessing as mp
import time

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


class Shearer(mp.Process):
    def __init__(self, flock, total):
        super().__init__()
        self.flock, self.total = flock, total

    def clip(self, sheep):
        return sum(i * sheep % 7 for i in range(150_000))

    def skirt(self, sheep):
        return sum(i * sheep % 5 for i in range(150_000))

    def run(self):
        for sheep in self.flock:
            weight = self.clip(sheep) + self.skirt(sheep)
            with self.total.get_lock():
                self.total.value += weight


def main():
    total = mp.Value("q", 0)
    gang = [Shearer(range(i, 180, 2), total) for i in range(2)]
    for shearer in gang:
        shearer.start()
    while any(shearer.is_alive() for shearer in gang):
        time.sleep(0.05)
    assert total.value


if __name__ == "__main__":
    main()
