"""The steps wait for the first of two feeding threads, which is slower than all after it."""

import queue
import sys
import threading
import time

import forksafe_prof

EXPECTED = {"kinds": ["slow-stage", "input-starvation"], "functions": ["haul"], "words": [], "has_fix": True}


def haul(basket):
    time.sleep(0.025)
    return [basket + i for i in range(50)]


def rinse(oysters):
    time.sleep(0.002)
    return oysters[::-1]


class Station(threading.Thread):
    def __init__(self, work, source, sink):
        super().__init__(daemon=True)
        self.work, self.source, self.sink = work, source, sink
        self.start()

    def run(self):
        while True:
            self.sink.put(self.work(self.source.get()))


def grade(oysters):
    time.sleep(0.004)
    return sum(weight > 60 for weight in oysters)


def main(fixed):
    orders, landed, clean = queue.Queue(), queue.Queue(8), queue.Queue(8)
    for basket in range(110):
        orders.put(basket)
    for _ in range(5 if fixed else 1):
        Station(haul, orders, landed)
    Station(rinse, landed, clean)
    for _ in range(110):
        forksafe_prof.step()
        grade(clean.get())


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
