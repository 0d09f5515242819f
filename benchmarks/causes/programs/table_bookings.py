"""Threads hold a condition's lock while they send a confirmation."""

import sys
import threading
import time

EXPECTED = {"kinds": ["lock-contention"], "functions": ["reserve"], "words": [], "has_fix": True}

TABLES = threading.Condition()


def send_confirmation():
    time.sleep(0.015)


def reserve(fixed):
    with TABLES:
        TABLES.notify_all()
        if not fixed:
            send_confirmation()
    if fixed:
        send_confirmation()


def host(fixed):
    for _ in range(40):
        reserve(fixed)
        time.sleep(0.002)


def main(fixed):
    hosts = [threading.Thread(target=host, args=(fixed,)) for _ in range(5)]
    for thread in hosts:
        thread.start()
    for thread in hosts:
        thread.join()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
