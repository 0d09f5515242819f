"""The middle of three stages parses dates with strptime, and the other two wait for it."""

import sqlite3
import sys
from datetime import datetime
from multiprocessing import JoinableQueue, Process

EXPECTED = {
    "kinds": ["slow-stage", "hot-spot"],
    "functions": ["annotate", "to_record"],
    "words": [],
    "has_fix": True,
}
FIXED = sys.argv[1:] == ["fixed"]


def to_record(line):
    *stamps, parcel = line.split(",")
    if FIXED:
        times = [datetime.fromisoformat(s) for s in stamps]
    else:
        times = [datetime.strptime(s, "%Y-%m-%d %H:%M:%S") for s in stamps]
    return parcel, (max(times) - min(times)).seconds


def annotate(lines, records):
    for batch in iter(lines.get, None):
        records.put([to_record(line) for line in batch])
        lines.task_done()
    records.put(None)


def store(records):
    db = sqlite3.connect(":memory:")
    db.execute("create table transit (parcel text primary key, seconds int)")
    for batch in iter(records.get, None):
        with db:
            db.executemany("insert into transit values (?, ?)", batch)
        records.task_done()
    db.close()


if __name__ == "__main__":
    lines, records = JoinableQueue(4), JoinableQueue(4)
    stages = [Process(target=annotate, args=(lines, records)), Process(target=store, args=(records,))]
    for stage in stages:
        stage.start()
    for start in range(0, 100_000, 1000):
        lines.put(
            [
                f"2025-03-01 08:{n % 60:02}:00,2025-03-01 12:00:{n % 59:02},2025-03-01 17:30:00,P{n}"
                for n in range(start, start + 1000)
            ]
        )
    lines.join()
    lines.put(None)
    for stage in stages:
        stage.join()
