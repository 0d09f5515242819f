"""Planted: one of a build script's three external tools is a slow child program (it waits needlessly)."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

EXPECTED = {"kinds": ["hot-spot"], "functions": ["stamp_edition"], "words": [], "has_fix": True}

STAMP = 'sleep "$2"; cksum "$1"'


def draft_edition(folder, region):
    path = folder / f"{region}.txt"
    rows = (json.dumps({"minute": n * 37 % 1440, "train": n}) for n in range(6000))
    path.write_text("\n".join(rows))
    return path


def order_edition(path):
    subprocess.run(["sort", "-o", path, path], check=True)


def stamp_edition(path, settle):
    done = subprocess.run(["sh", "-c", STAMP, "stamp", path, settle], check=True, capture_output=True)
    return int(done.stdout.split()[0])


def pack_edition(path):
    subprocess.check_call(["gzip", "-1", path])


def main():
    settle = "0" if sys.argv[1:] == ["fixed"] else "0.5"
    stamps = {}
    with tempfile.TemporaryDirectory() as folder:
        for region in ("north", "south", "east", "west", "coast", "metro"):
            path = draft_edition(Path(folder), region)
            order_edition(path)
            stamps[region] = stamp_edition(path, settle)
            pack_edition(path)
    print(stamps)


if __name__ == "__main__":
    main()
