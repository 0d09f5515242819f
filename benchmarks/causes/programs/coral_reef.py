"""Nothing is wrong: two workers build even archives, each checked by a brief child program."""

import json
import random
import subprocess
import tempfile
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path

EXPECTED = {"kinds": [], "functions": [], "words": [], "has_fix": False}


def measurements(seed):
    rng = random.Random(seed)
    return [{"t": n, "depth": round(rng.gauss(20, 3), 2), "site": seed} for n in range(14_000)]


def checksum(path):
    return subprocess.run(["cksum", path], capture_output=True, check=True).stdout.split()[0]


def deliver(folder, region):
    paths = [Path(folder, f"{region}-{n}.zip") for n in range(2)]
    for n, path in enumerate(paths):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("data.json", json.dumps(measurements(region * 2 + n)))
        with zipfile.ZipFile(path) as archive:
            assert len(json.loads(archive.read("data.json"))) == 14_000
    with ThreadPoolExecutor(2) as checks:
        return list(checks.map(checksum, paths))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2) as pool:
        jobs = [pool.submit(deliver, folder, region) for region in range(22)]
        assert all(len(job.result()) == 2 for job in as_completed(jobs))
