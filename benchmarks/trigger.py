"""How soon a running pool records, and how soon its trace is ready: python -m benchmarks.trigger"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FSPROF = [sys.executable, "-m", "forksafe_prof"]
POOL = Path(__file__).parent.parent / "examples/pool.py"
INTERVALS = ("all recording", "file ready", "command beyond the window")


def measure(folder: str, env: dict[str, str], window_s: float, processes: int) -> tuple[float, ...]:
    path = f"{folder}/trace.json"
    began = time.monotonic()
    subprocess.run(
        [*FSPROF, "trace", "-d", str(window_s), "-o", path], env=env, check=True, capture_output=True
    )
    command_s = time.monotonic() - began
    trace = json.loads(Path(path).read_bytes())
    starts_us = [
        process["start_us"] for process in trace["fsprof"]["processes"] if process["outcome"] == "traced"
    ]
    if len(starts_us) != processes:
        sys.exit(f"only {len(starts_us)} of {processes} processes were traced")
    # The trace's zero precedes the daemon's request, and the rename that ends the export sets the ctime.
    ready_ns = os.stat(path).st_ctime_ns - trace["baseTimeNanoseconds"]
    return max(starts_us) / 1e3, ready_ns / 1e6 - window_s * 1e3, (command_s - window_s) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--window", type=float, default=2, help="seconds")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        env = os.environ | {"FSPROF_DIR": f"{folder}/home"}
        argv = [sys.executable, POOL, "--start-method", "fork", "--workers", str(args.workers)]
        argv += ["--seconds", str(60 + args.rounds * (args.window + 5))]
        job = subprocess.Popen(argv, env=env | {"FSPROF": "1"}, start_new_session=True)
        try:
            while (
                len(json.loads(subprocess.check_output([*FSPROF, "ps", "--json"], env=env))) <= args.workers
            ):
                if job.poll() is not None:
                    sys.exit("the pool ended early")
            rounds = [measure(folder, env, args.window, args.workers + 1) for _ in range(args.rounds)]
        finally:
            os.killpg(job.pid, signal.SIGKILL)
            job.wait()
            subprocess.run([*FSPROF, "daemon", "--stop"], env=env, capture_output=True)
    print(
        f"{args.workers} CPU-bound workers, {os.cpu_count()} cores, {args.rounds} captures of {args.window} s"
    )
    print(f"{'ms':26} {'median':>7} {'worst':>7}")
    for name, values in zip(INTERVALS, zip(*rounds, strict=True), strict=True):
        print(f"{name:26} {statistics.median(values):7.1f} {max(values):7.1f}")


if __name__ == "__main__":
    main()
