"""A pool is sent its items one by one."""

import multiprocessing
import sys
import time


def square(number):
    return number * number


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(2) as pool:
        if "--planted" in sys.argv:
            while time.process_time() < 1.5:
                pool.map(square, range(20_000), chunksize=1)
        else:
            pool.map(square, range(20_000))
            pool.map(time.sleep, [0.1] * 44, chunksize=1)
