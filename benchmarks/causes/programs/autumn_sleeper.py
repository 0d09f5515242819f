"""Planted: a full garbage collection after every request walks a large long-lived timetable."""

import gc
import sys
from contextlib import contextmanager

EXPECTED = {
    "kinds": ["garbage-collection"],
    "functions": ["enquiry", "answer"],
    "words": [],
    "has_fix": True,
}


class Stop:
    def __init__(self, number):
        self.minute = number * 7 % 1440
        self.onward = []


def load_timetable(size):
    stops = [Stop(number) for number in range(size)]
    for number, stop in enumerate(stops):
        stop.onward.append(stops[(number * 31 + 7) % size])
    return stops


@contextmanager
def enquiry():
    route = []
    try:
        yield route
    finally:
        route.clear()
        gc.collect()


def answer(stop):
    with enquiry() as route:
        for _ in range(12_000):
            route.append(stop.minute)
            stop = stop.onward[0]
        return max(route)


def main():
    stops = load_timetable(150_000)
    if sys.argv[1:] == ["fixed"]:
        gc.freeze()
    print(sum(answer(stops[number * 101]) for number in range(80)))


if __name__ == "__main__":
    main()
