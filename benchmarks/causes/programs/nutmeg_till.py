"""Healthy: two processes take a shared lock thousands of times, each time only for an addition."""

import multiprocessing
import signal
import sys
import threading
import time

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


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


def ring_up(lock, total, sales):
    for sale in sales:
        amount = mix(12_000, sale) % 50
        with lock:
            total.value += amount


def main():
    install_signals()
    context = multiprocessing.get_context("fork")
    lock, total = context.Lock(), context.RawValue("q", 0)
    tills = [context.Process(target=ring_up, args=(lock, total, range(n, 6000, 2))) for n in range(2)]
    for till in tills:
        till.start()
    with Heartbeat():
        for till in tills:
            till.join()
    print(total.value)


if __name__ == "__main__":
    main()
