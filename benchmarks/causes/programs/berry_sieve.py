"""Planted: between short parallel rounds the parent blends the results alone while both workers idle."""

import multiprocessing
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

EXPECTED = {"kinds": ["pool-idle"], "functions": ["blend_results"], "words": [], "has_fix": True}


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


def install_signals():
    def report(number, frame):
        print("status: running in", frame.f_code.co_name, file=sys.stderr)

    signal.signal(signal.SIGUSR1, report)


def strain_punnet(seed):
    return mix(200_000, seed)


def blend_results(values):
    total = 0
    for value in values:
        for n in range(700_000):
            total += (value + n) % 13
    return total


def main(fixed):
    install_signals()
    total = 0
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(2, mp_context=context) as pool, Heartbeat():
        for turn in range(8):
            values = list(pool.map(strain_punnet, range(turn * 8, turn * 8 + 8)))
            if fixed:
                total += sum(pool.map(blend_results, [[value] for value in values]))
            else:
                total += blend_results(values)
    print(total)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
