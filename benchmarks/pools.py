"""Far more workers than cores: what a capture does to their job, and how soon they all record."""

import json
import subprocess
import sys
import time

import psutil

from benchmarks import commands, harness
from benchmarks.commands import BARE
from benchmarks.harness import FSPROF, ratios, spread
from forksafe_prof._control.daemon.remote import listening_pid

_POOL_SIZE = 200
_POOL_TIMEOUT_S = 20
_SHORT_JOB = f"""
import multiprocessing, time
start = time.perf_counter()
with multiprocessing.get_context("fork").Pool({_POOL_SIZE}) as pool:
    pool.map(abs, range(1000))
print(time.perf_counter() - start)
"""
_WORKERS = 256
_WAITING_JOB = f"""
import multiprocessing, time
with multiprocessing.get_context("fork").Pool({_WORKERS}) as pool:
    pool.map(time.sleep, [120] * {_WORKERS}, chunksize=1)
"""


def big_pool(rounds: int, folder: str) -> None:
    """The job times itself, so a profiler's start and its export are left out."""
    ways = commands.default_captures(folder, "--subprocesses")
    one_core = commands.core_limits()["one core"]
    times: dict[str, list[float]] = {name: [] for name in ways}
    timed_out = []
    for _ in range(max(rounds // 6, 2)):
        for name in list(times):
            try:
                times[name].append(
                    harness.fresh(_SHORT_JOB, *one_core, *ways[name], timeout_s=_POOL_TIMEOUT_S)
                )
            except TimeoutError:
                if name == BARE:
                    raise
                del times[name]
                timed_out.append((name, f"the command took over {_POOL_TIMEOUT_S}", ""))
    rows = [(name, spread(found), spread(ratios(found, times[BARE]))) for name, found in times.items()]
    title = f"A pool of {_POOL_SIZE} on one core, from its start to its end"
    harness.table(title, ("", "s", "x no tool"), rows + timed_out)


def _await_workers(job: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 60
    while len(json.loads(subprocess.check_output([*FSPROF, "ps", "--json"]))) != _WORKERS + 1:
        if job.poll() is not None or time.monotonic() > deadline:
            sys.exit("the pool did not start")


def _capture(folder: str) -> tuple[float, int]:
    """The milliseconds until the last worker began to record, and how many never did."""
    command = [*FSPROF, "trace", "-d", "1", "--json", "-o", f"{folder}/trace.json"]
    processes = json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=120).stdout)["processes"]
    starts_us = [process["start_us"] for process in processes if process["start_us"] is not None]
    return max(starts_us) / 1000, _WORKERS + 1 - len(starts_us)


def many_workers(rounds: int, folder: str) -> None:
    """Each round has a new pool: in its first capture, a worker runs our code cold and copies pages."""
    captures: dict[str, list[tuple[float, int]]] = {"first": [], "second": []}
    for _ in range(max(rounds // 6, 2)):
        with harness.job(["env", "FSPROF=1", sys.executable, "-c", _WAITING_JOB]) as job:
            _await_workers(job)
            for found in captures.values():
                found.append(_capture(folder))
            daemon_mb = psutil.Process(listening_pid(f"{folder}/home")).memory_info().rss / 1e6
    rows = []
    for name, found in captures.items():
        joined_ms, missed = zip(*found, strict=True)
        rows.append((name, spread(joined_ms, 0), f"{max(joined_ms):.0f}", str(sum(missed))))
    title = f"{_WORKERS} waiting workers; the daemon has {daemon_mb:.0f} MB resident"
    harness.table(title, ("capture", "until all record, ms", "worst", "left out"), rows)
