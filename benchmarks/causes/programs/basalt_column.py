"""Two processes hash passwords while they hold the lock that only guards the accounts file."""

import hashlib
import multiprocessing as mp
import re
import sys
import tempfile
from pathlib import Path

EXPECTED = {"kinds": ["lock-contention"], "functions": ["enrol", "derive"], "words": [], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]


def derive(name):
    return hashlib.pbkdf2_hmac("sha256", name.encode(), b"tenant-7", 70_000).hex()


def clean(addresses):
    return [a.lower() for a in addresses if re.fullmatch(r"[\w.]+@[\w.]+", a)]


def enrol(team, path, lock):
    for n in range(54):
        name, *aliases = clean(f"User.{team}.{n}.{k}@example.org" for k in range(1500))
        digest = derive(name) if FIXED else None
        with lock, path.open("a") as out:
            out.write(f"{name},{len(aliases)},{digest or derive(name)}\n")


def main():
    lock = mp.Lock()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "accounts.csv")
        path.write_text(f"admin,0,{derive('admin')}\n")
        teams = [mp.Process(target=enrol, args=(team, path, lock)) for team in ("east", "west")]
        for process in teams:
            process.start()
        for process in teams:
            process.join()
        assert len(path.read_text().splitlines()) == 109


if __name__ == "__main__":
    main()
