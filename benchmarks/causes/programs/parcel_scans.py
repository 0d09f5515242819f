"""Processes write and sync a shared journal while they hold its lock, so the others queue for it."""

import multiprocessing
import os
import sys
import tempfile
import time
import zlib

EXPECTED = {"kinds": ["lock-contention"], "functions": ["record"], "words": [], "has_fix": True}


def scan(depot, batch):
    time.sleep(0.002)
    return [f"{depot},{batch},{zlib.crc32(bytes([depot, batch, i]))}\n".encode() for i in range(110)]


def record(lock, journal, rows):
    with lock:
        for row in rows:
            journal.write(row)
            os.fsync(journal.fileno())


def depot_shift(depot, lock, path, fixed):
    with open(path, "ab", buffering=0) as journal:
        for batch in range(40):
            rows = scan(depot, batch)
            record(lock, journal, [b"".join(rows)] if fixed else rows)


def main(fixed):
    context = multiprocessing.get_context("fork")
    lock = context.Lock()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        path = os.path.join(folder, "scans.csv")
        depots = [context.Process(target=depot_shift, args=(i, lock, path, fixed)) for i in range(4)]
        for depot in depots:
            depot.start()
        for depot in depots:
            depot.join()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
