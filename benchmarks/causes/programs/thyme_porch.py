"""Healthy: a process pool with room to spare serves small bursts of orders that arrive on a timetable."""

import contextlib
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


@contextlib.contextmanager
def metrics(gauge):
    stop, readings = threading.Event(), []

    def poll():
        while not stop.wait(0.2):
            readings.append(gauge())

    thread = threading.Thread(target=poll, name="metrics", daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        stop.set()
        thread.join()


def install_signals():
    def report(number, frame):
        print("status: running in", frame.f_code.co_name, file=sys.stderr)

    signal.signal(signal.SIGUSR1, report)


def cook_order(order):
    return mix(300_000, order)


def arrivals():
    start = time.monotonic()
    for burst in range(8):
        time.sleep(max(0, start + 0.42 * burst - time.monotonic()))
        yield from range(burst * 10, burst * 10 + 2 + burst % 3)


def main():
    install_signals()
    served = []
    with multiprocessing.get_context("forkserver").Pool(2) as pool, metrics(lambda: len(served)):
        for order in arrivals():
            pool.apply_async(cook_order, (order,), callback=served.append)
        pool.close()
        pool.join()
    print(len(served), sum(served))


if __name__ == "__main__":
    main()
