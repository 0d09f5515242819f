"""One of a thread pool's downloads is far longer than the rest."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

EXPECTED = {"kinds": ["pool-uneven"], "functions": ["download"], "words": [], "has_fix": True}


def download(parts):
    for _ in range(parts):
        time.sleep(0.02)


def main(fixed):
    files = [5] * 12 + ([5] * 26 if fixed else [130])
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(download, files))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
