"""Times one workload under several tools, finely enough to see half a percent on a machine that drifts.

Each tool stays on in a forked child, and the children take turns at bursts of a few milliseconds on one core.
Times are totals, since a median would hide rare pauses. Children differ by where their memory lies, so each
batch forks new ones.
"""

import json
import os
import random
import struct
import sys
import time

from benchmarks import harness, tools, workloads

TURNS = 100  # in a batch
_SECONDS = struct.Struct("d")


class _Lane:
    def __init__(self, tool: tools.Tool, burst: workloads.Burst, folder: str) -> None:
        orders, self._orders = os.pipe()
        self._results, results = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            os.close(self._orders)
            os.makedirs(folder, exist_ok=True)
            with tool(folder):
                # This thread only: the tool's own threads may use any core.
                os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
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
            sys.exit("a tool failed")


def take_turns(workload: str, names: list[str], batches: int, folder: str) -> None:
    burst, order = getattr(workloads, workload)(), random.Random(0)
    burst()
    totals: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(batches):
        lanes = {}
        for name in order.sample(names, len(names)):
            lanes[name] = lane = _Lane(tools.TOOLS[name], burst, f"{folder}/{names.index(name)}")
            lane.take_turn(), lane.take_turn()  # a new child first copies the pages that it uses
        seconds = dict.fromkeys(names, 0.0)
        for _ in range(TURNS):
            for name in order.sample(names, len(names)):
                seconds[name] += lanes[name].take_turn()
        for name, lane in lanes.items():
            lane.close()
            totals[name].append(seconds[name])
    print(json.dumps(totals))


def measure(workload: str, names: list[str], batches: int, folder: str) -> dict[str, list[float]]:
    """Each tool's seconds in each batch, from a fresh interpreter."""
    if absent := [name for name in names if not tools.is_installed(name)]:
        print(f"\nNot installed, so left out: {'; '.join(absent)}")
    arguments = (workload, [name for name in names if name not in absent], batches, folder)
    return dict(harness.fresh(f"from benchmarks.lanes import take_turns; take_turns{arguments!r}"))
