"""Each order's customer is looked up in a list, where a set would do."""

import csv
import io
import sys
from collections import Counter
from multiprocessing import Pool

EXPECTED = {"kinds": ["hot-spot"], "functions": ["screen"], "words": [], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]

MEMBERS = [f"c{n:05d}" for n in range(0, 6000, 3)]
if FIXED:
    MEMBERS = set(MEMBERS)


def export(day):
    out = io.StringIO()
    csv.writer(out).writerows((f"c{(n * 37 + day) % 6000:05d}", n % 12, n % 90 + 0.5) for n in range(5000))
    return out.getvalue()


def screen(rows):
    return [row for row in rows if row["customer"] in MEMBERS]


def daily_totals(day):
    rows = list(csv.DictReader(io.StringIO(export(day)), ["customer", "shop", "amount"]))
    totals = Counter()
    for row in screen(rows):
        totals[row["shop"]] += float(row["amount"])
    return totals


if __name__ == "__main__":
    history = list(csv.reader(io.StringIO("".join(export(-day) for day in range(20)))))
    with Pool(2) as pool:
        totals = sum(pool.map(daily_totals, range(32), chunksize=1), Counter())
    assert set(totals) <= {row[1] for row in history}
