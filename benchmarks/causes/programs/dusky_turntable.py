"""Planted: two threads take the locks of two tracks in opposite orders and deadlock."""

import os
import threading
import time

EXPECTED = {"kinds": ["hang"], "functions": ["shunt_to", "receive"], "words": [], "has_fix": False}


class Track:
    def __init__(self, wagons):
        self.wagons = list(wagons)
        self.points = threading.Lock()

    def receive(self, wagon):
        with self.points:
            self.wagons.append(wagon)

    def shunt_to(self, other):
        with self.points:
            wagon = self.wagons.pop()
            time.sleep(0.01)
            other.receive(wagon)


def driver(source, target, delay):
    time.sleep(delay)
    for _ in range(100):
        source.shunt_to(target)


def main():
    timer = threading.Timer(4.0, os._exit, [0])
    timer.daemon = True
    timer.start()
    up, down = Track(range(200)), Track(range(200, 400))
    drivers = [
        threading.Thread(target=driver, args=route, daemon=True) for route in ((up, down, 0), (down, up, 0.3))
    ]
    for thread in drivers:
        thread.start()
    for thread in drivers:
        thread.join()


if __name__ == "__main__":
    main()
