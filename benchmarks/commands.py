"""What to put before a command to run it under each sampling profiler, as a user would."""

import os
import shutil
import sys

from benchmarks import harness

PY_SPY = shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
BARE = "nothing"


def fsprof(folder: str, *options: str) -> list[str]:
    return [*harness.FSPROF, "run", "-o", f"{folder}/trace.json", *options, "--"]


def py_spy(folder: str, *options: str) -> list[str]:
    return [str(PY_SPY), "record", "--format", "raw", "-o", f"{folder}/stacks.txt", *options, "--"]


def default_captures(folder: str, *py_spy_options: str) -> dict[str, list[str]]:
    found = {BARE: [], "fsprof run": fsprof(folder)}
    if PY_SPY:
        found["py-spy"] = py_spy(folder, *py_spy_options)
    else:
        print("\nNot installed, so left out: py-spy")
    return found


def core_limits() -> dict[str, list[str]]:
    """With a core to spare for the profiler, if this machine has one, and with one core for both."""
    cores = os.sched_getaffinity(0)
    free: dict[str, list[str]] = {"free core": []} if len(cores) > 1 else {}
    return free | {"one core": ["taskset", "-c", str(max(cores))]}
