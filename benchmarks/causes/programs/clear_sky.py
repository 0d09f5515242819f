"""Nothing is wrong: two workers share even log files, and send back small summaries."""

import csv
import io
import json
import re
from collections import Counter
from multiprocessing import Pool

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}

LINE = re.compile(r"(\S+) GET (\S+) (\d+) (\d+)")


def load(hour):
    return [f"host{n % 200} GET /p/{n * hour % 50} {200 + n % 3} {n * 13 % 900}" for n in range(12_000)]


def parse(lines):
    return [LINE.match(line).groups() for line in lines]


def to_csv(rows):
    out = io.StringIO()
    csv.writer(out).writerows(rows)
    return out.tell()


def tally(rows):
    traffic = Counter()
    for _, path, status, size in rows:
        traffic[f"{path} {status}"] += int(size)
    return traffic


def summarise(hour):
    rows = parse(load(hour))
    assert to_csv(rows)
    return tally(rows)


if __name__ == "__main__":
    with Pool(2) as pool:
        traffic = sum(pool.imap_unordered(summarise, range(140)), Counter())
    assert json.dumps(traffic.most_common(10))
