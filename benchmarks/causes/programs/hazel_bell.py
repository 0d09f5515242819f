"""Planted: one path skips task_done, so Queue.join waits for ever although every order is finished."""

import contextlib
import queue
import signal
import threading

EXPECTED = {"kinds": ["hang"], "functions": ["close_kitchen", "take_orders"], "words": [], "has_fix": False}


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


class Overdue(Exception):
    pass


@contextlib.contextmanager
def time_limit(seconds):
    def expire(number, frame):
        raise Overdue

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def take_orders(orders, plates):
    while True:
        order = orders.get()
        if order % 17 == 16:
            continue
        plates.append(mix(60_000, order))
        orders.task_done()


def close_kitchen(orders):
    orders.join()


def main():
    orders, plates = queue.Queue(), []
    for _ in range(2):
        threading.Thread(target=take_orders, args=(orders, plates), daemon=True).start()
    for order in range(40):
        orders.put(order)
    with metrics(orders.qsize):
        try:
            with time_limit(4.3):
                close_kitchen(orders)
        except Overdue:
            print("gave up")
    print(len(plates))


if __name__ == "__main__":
    main()
