"""A child is forked while another thread holds the cache's lock, and waits for it until it is killed."""

import multiprocessing
import sys
import threading
import time
import warnings

EXPECTED = {"kinds": ["hang"], "functions": ["read_prices"], "words": [], "has_fix": True}

CACHE_LOCK = threading.Lock()


def refresh(began):
    with CACHE_LOCK:
        began.set()
        time.sleep(0.3)


def read_prices():
    with CACHE_LOCK:
        return list(range(100))


def main(fixed):
    warnings.simplefilter("ignore", DeprecationWarning)
    began = threading.Event()
    refresher = threading.Thread(target=refresh, args=(began,))
    refresher.start()
    began.wait()
    if fixed:
        refresher.join()
    child = multiprocessing.get_context("fork").Process(target=read_prices)
    child.start()
    child.join(3)
    child.kill()
    child.join()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
