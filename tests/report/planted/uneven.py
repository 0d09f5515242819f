"""One of a pool's tasks is far longer than the rest."""

import multiprocessing
import sys
import time


def fetch_thumbnail():
    time.sleep(0.1)


def fetch_video():
    for _ in range(30):
        time.sleep(0.1)


def download(number):
    (fetch_video if number == 7 and "--planted" in sys.argv else fetch_thumbnail)()


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.map(download, range(16 if "--planted" in sys.argv else 88), chunksize=1)
