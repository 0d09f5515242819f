"""Four threads run pure Python and queue for the GIL, while the second core is idle."""

import functools
import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed

EXPECTED = {
    "kinds": ["gil-contention"],
    "functions": ["trace_rays", "evaluate"],
    "words": [],
    "has_fix": True,
}


def checked(function):
    @functools.wraps(function)
    def wrapper(*args):
        value = function(*args)
        assert value >= 0
        return value

    return wrapper


def trace_rays(angle):
    return sum(ray * angle % 11 for ray in range(1_000_000))


@checked
def evaluate(angle):
    return trace_rays(angle) / 1000


def read_catalogue():
    time.sleep(0.1)
    return range(20, 52)


def main(fixed):
    angles = read_catalogue()
    with ProcessPoolExecutor(2) if fixed else ThreadPoolExecutor(4) as pool:
        futures = {pool.submit(evaluate, angle): angle for angle in angles}
        scores = {futures[f]: f.result() for f in as_completed(futures)}
    json.dumps(scores)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
