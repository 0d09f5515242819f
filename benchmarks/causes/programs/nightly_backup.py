"""The time goes to a gzip child process that is run at its slowest level."""

import hashlib
import json
import random
import subprocess
import sys

EXPECTED = {"kinds": ["hot-spot"], "functions": ["pack"], "words": ["gzip"], "has_fix": True}


def dump(table):
    rng = random.Random(table)
    return bytes(rng.choices(b"ACGT", k=150_000)) * 3


def pack(data, level):
    return subprocess.run(["gzip", "-c", level], input=data, capture_output=True, check=True).stdout


def describe(table, archive):
    return {"table": table, "bytes": len(archive), "sha256": hashlib.sha256(archive).hexdigest()}


def main(fixed):
    manifest = []
    for table in range(7):
        archive = pack(dump(table), "-1" if fixed else "-9")
        manifest.append(describe(table, archive))
    return json.dumps(manifest)


if __name__ == "__main__":
    main(sys.argv[1:] == ["fixed"])
