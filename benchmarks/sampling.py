"""Sampled against measured shares, beside a call that releases the GIL: python -m benchmarks.sampling"""

import hashlib
import json
import os
import tempfile
import time
from pathlib import Path

import forksafe_prof

SECONDS = 10
DATA = bytes(1_000_000)


def in_python(count: int) -> None:
    for _ in range(count):
        pass


def in_hashlib(count: int) -> None:
    hashlib.sha256(DATA).digest()


def compare(count: int, path: Path) -> tuple[float, float]:
    measured = {"in_python": 0.0, "in_hashlib": 0.0}
    with forksafe_prof.trace(path):
        while sum(measured.values()) < SECONDS:
            for phase in (in_python, in_hashlib):
                began = time.perf_counter()
                phase(count)
                measured[phase.__name__] += time.perf_counter() - began
    events = json.loads(path.read_bytes())["traceEvents"]
    sampled = {name: sum(event["dur"] for event in events if event["name"] == name) for name in measured}
    first, second = (100 * times["in_python"] / sum(times.values()) for times in (measured, sampled))
    return first, second


def main() -> None:
    print(f"Python's share of a loop, % ({SECONDS} s at the default rate)\nmeasured  sampled  difference")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.environ["FSPROF_DIR"] = f"{folder}/home"
        for count in (10_000, 50_000, 200_000):
            measured, sampled = compare(count, Path(folder, "trace.json"))
            print(f"{measured:8.1f} {sampled:8.1f} {sampled - measured:+11.1f}")


if __name__ == "__main__":
    main()
