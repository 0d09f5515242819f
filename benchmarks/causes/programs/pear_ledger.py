"""Planted: the journal is opened and synced to disk again for every single entry."""

import json
import os
import sys
import tempfile
import threading
import time

EXPECTED = {"kinds": ["hot-spot"], "functions": ["record_entry"], "words": [], "has_fix": True}


class Heartbeat(threading.Thread):
    def __init__(self):
        super().__init__(name="heartbeat", daemon=True)
        self.finished = threading.Event()
        self.last_seen = time.time()

    def run(self):
        while not self.finished.wait(0.25):
            self.last_seen = time.time()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc):
        self.finished.set()
        self.join()


class Journal:
    def __init__(self, path, fixed):
        self.path = path
        self.fixed = fixed
        self.pending = []

    def record_entry(self, line):
        self.pending.append(line)
        if self.fixed and len(self.pending) < 1000:
            return
        with open(self.path, "a") as out:
            out.writelines(self.pending)
            out.flush()
            os.fsync(out.fileno())
        self.pending.clear()


def describe_sale(number):
    return json.dumps({"sale": number, "kilos": number % 37, "stall": f"s{number % 9}"}) + "\n"


def main(fixed):
    with tempfile.TemporaryDirectory() as folder, Heartbeat():
        journal = Journal(os.path.join(folder, "sales.jsonl"), fixed)
        for number in range(6000):
            journal.record_entry(describe_sale(number))
        with open(journal.path) as source:
            print(sum(json.loads(line)["kilos"] for line in source))


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
