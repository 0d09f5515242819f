"""Runs a program under a profiler. Returns the program's own times and the profile's, under the same keys."""

import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import commands, harness
from benchmarks.accuracy import stopwatch

Times = dict[str, float]
WHOLE = stopwatch.measured.__name__
_HERE = Path(__file__).parent.name
_PY_SPY_FRAME = re.compile(r"(.+) \((.+):(\d+)\)")


class Setup(NamedTuple):
    folder: str
    limit: list[str]  # on the cores of the profiler and the program
    rate: int
    seconds: float


def _run(setup: Setup, profiler: list[str], module: str, name: str) -> Times:
    program = [sys.executable, "-m", f"{__package__}.{module}", name, str(setup.seconds)]
    return dict(harness.result([*setup.limit, *profiler, *program], 60 + 3 * setup.seconds))


def _run_ours(setup: Setup, module: str, name: str) -> tuple[Times, dict[str, Any]]:
    truth = _run(setup, commands.fsprof(setup.folder, "--rate", str(setup.rate)), module, name)
    command = [*harness.FSPROF, "report", "--json", "--top", "1000", f"{setup.folder}/trace.json"]
    return truth, json.loads(subprocess.check_output(command, timeout=120))


def _is_here(file: str | None) -> bool:
    return Path(file or "").parent.name == _HERE


def _rows(report: dict[str, Any], table: str) -> Iterator[dict[str, Any]]:
    return (row for role in report["roles"] for row in role.get(table, ()) if _is_here(row["file"]))


def fsprof_times(setup: Setup, name: str, on_cpu: bool) -> tuple[Times, Times]:
    truth, report = _run_ours(setup, "programs", name)
    times: Counter[str] = Counter()
    for table, key in (("by_total", "{name}"), ("by_line", "{name}:{line}")):
        for row in _rows(report, table):
            times[key.format(**row)] += row["total"]["running_s"] + (
                0 if on_cpu else row["total"]["waiting_s"]
            )
    return truth, times


def fsprof_states(setup: Setup, name: str) -> tuple[Times, Times]:
    truth, report = _run_ours(setup, "waits", name)
    times: Counter[str] = Counter()
    for total in (row["total"] for row in _rows(report, "by_total") if row["name"] == WHOLE):
        times.update({WHOLE: total["running_s"] + total["waiting_s"], "running": total["running_s"]})
        times.update(total.get("waits_s", {}))
    return truth, times


def py_spy_times(setup: Setup, name: str, on_cpu: bool) -> tuple[Times, Times]:
    options = ["--rate", str(setup.rate), "--full-filenames", *([] if on_cpu else ["--idle"])]
    truth = _run(setup, commands.py_spy(setup.folder, *options), "programs", name)
    times: Counter[str] = Counter()
    stacks = Path(setup.folder, "stacks.txt")
    for row in stacks.read_text().splitlines():
        stack, _, count = row.rpartition(" ")
        keys = set()  # so that recursion counts once
        for frame in map(_PY_SPY_FRAME.fullmatch, stack.split(";")):
            if frame and _is_here(frame[2]):
                keys |= {frame[1], f"{frame[1]}:{frame[3]}"}
        times.update(dict.fromkeys(keys, int(count) / setup.rate))
    stacks.unlink()
    return truth, times
