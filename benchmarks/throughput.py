"""What the settings that are meant to be left on cost a job, to a few tenths of a percent.

That is far below a virtual machine's drift. So each setting has a forked child, and they take turns at bursts
of some 20 ms. The ratio is of total times, since a median would hide rare pauses. Children differ by where
their memory lies, so each batch forks new ones, and the error is over the batches.
"""

import contextlib
import json
import os
import random
import statistics
import struct
import time
from importlib.util import find_spec

from benchmarks import harness, tools, workloads

_BARE = "nothing"
_TOOLS = {
    _BARE: contextlib.nullcontext,
    "nothing (the noise)": contextlib.nullcontext,
    "fsprof, armed": tools.armed,
    "fsprof, flight recorder": tools.flight,
    "fsprof, default capture": tools.recording,
}
_TURNS = 40
_SECONDS = struct.Struct("d")


class _Lane:
    def __init__(self, tool: tools.Tool, burst: workloads.Burst, folder: str) -> None:
        orders, self._orders = os.pipe()
        self._results, results = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            os.close(self._orders)
            with tool(folder):
                while os.read(orders, 1) == b"+":
                    began = time.perf_counter()
                    burst()
                    os.write(results, _SECONDS.pack(time.perf_counter() - began))
            os._exit(0)
        os.close(orders)
        os.close(results)

    def take_turn(self) -> float:
        os.write(self._orders, b"+")
        return float(_SECONDS.unpack(os.read(self._results, _SECONDS.size))[0])

    def close(self) -> None:
        os.write(self._orders, b".")
        os.close(self._orders)
        os.close(self._results)
        if os.waitpid(self._pid, 0)[1]:
            raise SystemExit("a child failed")


def take_turns(workload: str, batches: int, folder: str) -> None:
    """In a fresh interpreter. Prints each setting's total time in each batch."""
    burst, order, names = getattr(workloads, workload)(0.1), random.Random(0), list(_TOOLS)
    burst()
    totals: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(batches):
        lanes = {name: _Lane(_TOOLS[name], burst, folder) for name in order.sample(names, len(names))}
        for lane in list(lanes.values()) * 2:  # a new child first copies the pages that it uses
            lane.take_turn()
        seconds = dict.fromkeys(names, 0.0)
        for _ in range(_TURNS):
            for name in order.sample(names, len(names)):
                seconds[name] += lanes[name].take_turn()
        for name, lane in lanes.items():
            lane.close()
            totals[name].append(seconds[name])
    print(json.dumps(totals))


def _percent_slower(ratios: list[float]) -> str:
    error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    return f"{100 * (statistics.mean(ratios) - 1):+.2f} +- {100 * error:.2f}"


def run(rounds: int, folder: str) -> None:
    jobs = {"cpu_bound": "CPU-bound Python"} | ({"training": "training"} if find_spec("torch") else {})
    columns = []
    for job in jobs:
        totals = harness.fresh(
            f"from benchmarks.throughput import take_turns as go; go{(job, rounds, folder)!r}"
        )
        bare = totals.pop(_BARE)
        columns.append([_percent_slower(harness.ratios(seconds, bare)) for seconds in totals.values()])
    rows = list(zip(list(_TOOLS)[1:], *columns, strict=True))
    harness.table(
        "% slower than with no tool: the mean, and twice its standard error", ("", *jobs.values()), rows
    )
