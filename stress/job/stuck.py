"""Times forks and exit with a runtime thread stuck for good. The argument names the thread."""

import json
import os
import subprocess
import sys
import time

import forksafe_prof
from stress.job import child, ledger, traps

_LATER_FORKS = 20


def _timed_fork() -> tuple[float, int]:
    began = time.monotonic()
    pid = os.fork()
    if not pid:
        sys.exit(7)
    return (time.monotonic() - began) * 1000, child.reap(pid)


def _subject(thread: str) -> None:
    traps.Trap(f"fsprof-{thread}").wait()
    times_ms, statuses = zip(*(_timed_fork() for _ in range(1 + _LATER_FORKS)), strict=True)
    figures = {
        "deadline_ms": forksafe_prof.status()["settings"]["fork_deadline"] * 1000,
        "first_fork_ms": times_ms[0],
        "median_later_fork_ms": sorted(times_ms[1:])[_LATER_FORKS // 2],
        "slowest_later_fork_ms": max(times_ms[1:]),
        "crashes": sum(status != 7 for status in statuses),
        "exit_began": time.monotonic(),
    }
    print(json.dumps(figures))


def _watch(thread: str) -> None:
    """From a parent, because only a parent sees when an exit is over."""
    child.restore_stderr()
    argv = [sys.executable, "-W", "ignore::DeprecationWarning", "-m", __spec__.name, thread, "subject"]
    figures = json.loads(subprocess.check_output(argv))
    figures["exit_ms"] = (time.monotonic() - figures.pop("exit_began")) * 1000
    with open(ledger.path("figures"), "w") as file:
        json.dump(figures, file)


if __name__ == "__main__":
    (_subject if sys.argv[2:] else _watch)(sys.argv[1])
