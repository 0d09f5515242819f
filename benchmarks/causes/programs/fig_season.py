"""Planted: every 40th step writes the whole state as highly compressed JSON, which takes most of the run."""

import gzip
import json
import os
import pickle
import random
import sys
import tempfile
import threading
import time

try:
    import forksafe_prof
except ImportError:
    forksafe_prof = None

EXPECTED = {"kinds": ["slow-steps"], "functions": ["file_almanac"], "words": [], "has_fix": True}


def mark_step():
    if forksafe_prof is not None:
        forksafe_prof.step()


def mix(rounds, seed):
    value = seed
    for n in range(rounds):
        value = (value * 31 + n) % 1_000_003
    return value


class Heartbeat(threading.Thread):
    def __init__(self):
        super().__init__(name="heartbeat", daemon=True)
        self.finished = threading.Event()
        self.last_seen = time.time()

    def run(self):
        while not self.finished.wait(0.25):
            self.last_seen = time.time()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc):
        self.finished.set()
        self.join()


def file_almanac(path, state, fixed):
    if fixed:
        with open(path, "wb") as out:
            pickle.dump(state, out)
        return
    with gzip.open(path, "wb", compresslevel=9) as out:
        out.write(json.dumps(state).encode())


def advance_day(state, day):
    state[day] += mix(35_000, day) / 1e6


def main(fixed):
    rng = random.Random(3)
    state = [rng.random() for _ in range(150_000)]
    with tempfile.TemporaryDirectory() as folder, Heartbeat():
        for day in range(220):
            advance_day(state, day)
            if day % 40 == 39:
                file_almanac(os.path.join(folder, "almanac"), state, fixed)
            mark_step()
    print(round(sum(state), 3))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
