"""A pool's worker dies in the middle of a task, so its result never comes. The parent gives up in the end."""

import contextlib
import multiprocessing
import os
import sys
import time

EXPECTED = {"kinds": ["hang"], "functions": ["main"], "words": [], "has_fix": True}


def encode(track):
    if track < 0:
        os._exit(1)
    time.sleep(0.05)


def main(fixed):
    tracks = [*range(10), 1 if fixed else -1]
    with (
        multiprocessing.get_context("fork").Pool(2) as pool,
        contextlib.suppress(multiprocessing.TimeoutError),
    ):
        pool.map_async(encode, tracks, 1).get(3)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
