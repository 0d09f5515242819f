"""Busy workers, with a span for each task. Prints their memory early and late, and when the job ended."""

import json
import multiprocessing
import random
import sys
import time
from pathlib import Path

from benchmarks.long_run.workload import TASKS
from forksafe_prof import span


def resident_mb():
    """It includes the mapped pages of the spool."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def work(seed, seconds):
    chance, began, sizes = random.Random(seed), time.monotonic(), []
    for tenth in range(1, 11):
        while time.monotonic() < began + seconds * tenth / 10:
            task = chance.choice(TASKS)
            with span(task.__name__):
                task(chance)
        sizes.append(resident_mb())
    return sizes


if __name__ == "__main__":
    workers, seconds = int(sys.argv[1]), float(sys.argv[2])
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        sizes = pool.starmap(work, [(seed, seconds) for seed in range(workers)], chunksize=1)
    print(json.dumps({"sizes": [max(column) for column in zip(*sizes, strict=True)], "ended": time.time()}))
