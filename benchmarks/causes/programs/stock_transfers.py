"""Two threads take two locks in opposite orders and deadlock, until a watchdog ends the program."""

import sys
import threading
import time

EXPECTED = {"kinds": ["hang"], "functions": ["move"], "words": [], "has_fix": True}

LOCKS = {"north": threading.Lock(), "south": threading.Lock()}
STOCK = {"north": 500, "south": 500}


def count_shelf(site):
    time.sleep(0.05)
    return STOCK[site]


def move(source, target, fixed):
    first, second = sorted((source, target)) if fixed else (source, target)
    with LOCKS[first]:
        count_shelf(first)
        with LOCKS[second]:
            STOCK[source] -= 10
            STOCK[target] += 10


def driver(source, target, fixed):
    for _ in range(4):
        move(source, target, fixed)


def watchdog(threads, seconds):
    for thread in threads:
        thread.join(seconds / len(threads))


def main(fixed):
    trips = [("north", "south", fixed), ("south", "north", fixed)]
    threads = [threading.Thread(target=driver, args=trip, daemon=True) for trip in trips]
    for thread in threads:
        thread.start()
    watchdog(threads, 3.7)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
