"""The collector scans a large index again and again, and frees nothing."""

import gc
import sys

index = []


def parse_records():
    return [[number] for number in range(100_000)]


if __name__ == "__main__":
    if "--planted" not in sys.argv:
        gc.set_threshold(0)
    for _ in range(12):
        index.append(parse_records())
