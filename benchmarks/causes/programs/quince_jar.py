"""Planted: post_batch computes and uploads while it holds a lock that four processes share."""

import contextlib
import multiprocessing
import signal
import sys
import threading
import time

EXPECTED = {"kinds": ["lock-contention"], "functions": ["post_batch"], "words": [], "has_fix": True}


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


def post_batch(lock, total, batch, fixed):
    with contextlib.nullcontext() if fixed else lock:
        code = mix(100_000, batch)
        time.sleep(0.03)
        with lock:
            total.value += code % 100


def clerk(lock, total, batches, fixed):
    for batch in batches:
        post_batch(lock, total, mix(20_000, batch), fixed)


def main(fixed):
    install_signals()
    context = multiprocessing.get_context("fork")
    lock, total = context.RLock(), context.RawValue("q", 0)
    clerks = [context.Process(target=clerk, args=(lock, total, range(n, 80, 4), fixed)) for n in range(4)]
    for process in clerks:
        process.start()
    with Heartbeat():
        for process in clerks:
            process.join()
    print(total.value)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
