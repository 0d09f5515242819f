"""A nightly export spends most of its time in xz, run through the shell at a high level."""

import csv
import random
import shlex
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

EXPECTED = {"kinds": ["hot-spot"], "functions": ["pack"], "words": ["xz"], "has_fix": True}
FIXED = sys.argv[1:] == ["fixed"]


def dump(path, seed):
    rng = random.Random(seed)
    with path.open("w", newline="") as out:
        writer = csv.writer(out)
        for n in range(26_000):
            writer.writerow([n, f"store-{rng.randrange(400)}", rng.randrange(10**6), "settled", "EUR"])


def pack(path):
    subprocess.run(f"xz -T1 {'-0' if FIXED else '-6'} {shlex.quote(str(path))}", shell=True, check=True)
    return path.with_suffix(".csv.xz")


with tempfile.TemporaryDirectory() as tmp:
    parts = []
    for table in ("sales", "refunds", "stock"):
        source = Path(tmp, table + ".csv")
        dump(source, table)
        with source.open(newline="") as written:
            assert sum(int(row["cents"]) for row in csv.DictReader(written, ["id", "store", "cents"])) > 0
        parts.append(pack(source))
    with zipfile.ZipFile(Path(tmp, "nightly.zip"), "w") as bundle:
        for part in parts:
            bundle.write(part, part.name)
