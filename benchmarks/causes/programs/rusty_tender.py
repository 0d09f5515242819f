"""Planted: the last process of a three-process pipeline queries an unindexed table for every item."""

import multiprocessing as mp
import sqlite3
import sys
from contextlib import closing

EXPECTED = {"kinds": ["slow-stage"], "functions": ["price", "accounts"], "words": [], "has_fix": True}


def weighbridge(out):
    for batch in range(150):
        out.put([f"{(batch * 8 + n) * 7919 % 60_000};{20 + n}" for n in range(8)])
    out.put(None)


def tally_office(source, out):
    while (lines := source.get()) is not None:
        out.put([tuple(map(int, line.split(";"))) for line in lines])
    out.put(None)


def price(db, route, tonnes):
    (rate,) = db.execute("select max(rate) from tariff where route = ?", (route,)).fetchone()
    return rate * tonnes


def accounts(source, fixed):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("create table tariff (route integer, rate integer)")
        db.executemany("insert into tariff values (?, ?)", ((n, n % 23) for n in range(60_000)))
        if fixed:
            db.execute("create index by_route on tariff (route)")
        total = 0
        for loads in iter(source.get, None):
            for route, tonnes in loads:
                total += price(db, route, tonnes)
    print(total)


def main():
    context = mp.get_context("forkserver")
    raw, parsed = context.Queue(4), context.Queue(4)
    processes = [
        context.Process(target=weighbridge, args=(raw,)),
        context.Process(target=tally_office, args=(raw, parsed)),
        context.Process(target=accounts, args=(parsed, sys.argv[1:] == ["fixed"])),
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    main()
