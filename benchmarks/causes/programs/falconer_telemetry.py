"""The tracker's worker keeps every frame that it has decoded, so its memory grows steadily."""

import multiprocessing as mp
import time
import zlib

import forksafe_prof

EXPECTED = {"kinds": ["memory-growth"], "functions": ["decode", "receive"], "words": [], "has_fix": False}


class Tracker:
    def __init__(self):
        self.recent = {}

    def decode(self, number):
        frame = bytes([number % 255 + 1]) * 1_000_000
        self.recent[number] = frame
        return zlib.crc32(frame)


def receive():
    tracker = Tracker()
    for number in range(280):
        forksafe_prof.step()
        time.sleep(0.008)
        tracker.decode(number)


def main():
    worker = mp.get_context("spawn").Process(target=receive)
    worker.start()
    while worker.is_alive():
        time.sleep(0.1)
    assert worker.exitcode == 0


if __name__ == "__main__":
    main()
