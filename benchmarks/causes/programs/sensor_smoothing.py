"""One line in the pool's task sums the whole history again for every reading."""

import itertools
import json
import multiprocessing
import random
import sys

EXPECTED = {"kinds": ["hot-spot"], "functions": ["summarise"], "words": [], "has_fix": True}


def readings(sensor):
    rng = random.Random(sensor)
    return [rng.gauss(20, 3) for _ in range(8_000)]


def summarise(sensor, fixed):
    values = readings(sensor)
    totals = list(itertools.accumulate(values))
    alerts = 0
    for i, value in enumerate(values, 1):
        total = totals[i - 1] if fixed else sum(values[:i])
        if abs(value - total / i) > 6:
            alerts += 1
    return {"sensor": sensor, "alerts": alerts, "peak": max(values)}


def main(fixed):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        rows = pool.starmap(summarise, [(sensor, fixed) for sensor in range(24)], chunksize=1)
    return json.dumps(rows)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
