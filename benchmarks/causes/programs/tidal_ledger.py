"""Planted: a journal is flushed and fsynced after every single entry."""

import json
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

EXPECTED = {"kinds": ["hot-spot"], "functions": ["note"], "words": [], "has_fix": True}

ENTRIES = 10_000


class Journal:
    def __init__(self, handle, every):
        self.handle = handle
        self.every = every
        self.count = 0

    def note(self, entry):
        self.handle.write(json.dumps(entry) + "\n")
        self.count += 1
        if self.count % self.every == 0:
            self.handle.flush()
            os.fsync(self.handle.fileno())


@contextmanager
def open_journal(path, every):
    with path.open("w") as handle:
        yield Journal(handle, every)


def harbour_dues(number):
    return {"vessel": number, "dues": sum((number + day) % 17 for day in range(200))}


def main():
    every = 2000 if sys.argv[1:] == ["fixed"] else 1
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dues.jsonl")
        with open_journal(path, every) as journal:
            for number in range(ENTRIES):
                journal.note(harbour_dues(number))
        print(path.stat().st_size, "bytes")


if __name__ == "__main__":
    main()
