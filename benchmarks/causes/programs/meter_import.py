"""Every imported row is synced to the disk on its own."""

import collections
import json
import os
import sys
import tempfile

EXPECTED = {"kinds": ["hot-spot"], "functions": ["append"], "words": ["disk", "fsync"], "has_fix": True}


def parse(line):
    meter, hour, watts = line.split(",")
    return {"meter": meter, "hour": int(hour), "kwh": int(watts) / 1000}


def append(store, row, durable):
    store.write(json.dumps(row) + "\n")
    if durable:
        store.flush()
        os.fsync(store.fileno())


def main(fixed):
    totals = collections.Counter()
    with tempfile.TemporaryFile("w", dir="/var/tmp") as store:
        for i in range(12_000):
            row = parse(f"M{i % 40},{i // 40},{i * 37 % 900}")
            totals[row["meter"]] += row["kwh"]
            append(store, row, durable=not fixed or i % 1000 == 999)
    return totals


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
