"""The collector scans a large index again and again, and frees nothing."""

import gc
import sys
import time

index = []


def parse_records():
    return [[number] for number in range(100_000)]


if __name__ == "__main__":
    if "--planted" not in sys.argv:
        gc.set_threshold(0)
    while time.process_time() < 2:
        index.clear()
        for _ in range(12):
            index.append(parse_records())
