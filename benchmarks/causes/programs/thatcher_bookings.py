"""Pool workers wait for a confirmation while they hold a manager's lock."""

import functools
import multiprocessing as mp
import sys
import time

EXPECTED = {"kinds": ["lock-contention"], "functions": ["book", "confirm"], "words": [], "has_fix": True}


def survey(roof):
    time.sleep(0.008)
    return sum(i * roof % 5 for i in range(10_000))


def confirm(roof):
    time.sleep(0.03)
    return f"R{roof:04d}"


def book(diary, turn, early, roof):
    bundles = survey(roof)
    code = confirm(roof) if early else None
    with turn:
        diary[roof] = (code or confirm(roof), bundles)
    return bundles


def main(fixed):
    context = mp.get_context("forkserver")
    with context.Manager() as manager, context.Pool(4) as pool:
        diary = manager.dict()
        task = functools.partial(book, diary, manager.Lock(), fixed)
        list(pool.imap_unordered(task, range(88), chunksize=2))
        assert len(diary) == 88


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
