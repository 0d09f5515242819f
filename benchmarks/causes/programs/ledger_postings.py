"""Threads hold the ledger's lock while they wait for the bank to confirm."""

import collections
import json
import sys
import threading
import time

EXPECTED = {"kinds": ["lock-contention"], "functions": ["post_entry"], "words": [], "has_fix": True}

LOCK = threading.Lock()
BALANCES = collections.Counter()


def confirm(entry):
    time.sleep(0.01)
    return entry["cents"]


def post_entry(entry, fixed):
    cents = confirm(entry) if fixed else None
    with LOCK:
        if cents is None:
            cents = confirm(entry)
        BALANCES[entry["account"]] += cents


def clerk(branch, fixed):
    for i in range(45):
        text = json.dumps({"account": f"{branch}-{i % 7}", "cents": i * 125})
        time.sleep(0.001)
        post_entry(json.loads(text), fixed)


def main(fixed):
    threads = [threading.Thread(target=clerk, args=(branch, fixed)) for branch in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
