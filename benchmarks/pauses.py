"""How much a sampler slows a job that never rests, with a free core and without.

`lanes` cannot tell that: a lane is idle between its turns, when a sampler may back off, and on one core each
tool would slow the other lanes too. Here a tool has the machine to itself, and the job is its own reference.
It repeats one small piece of work. A sample slows few of them, so the median of the neighbouring pieces is
what each would have taken without, however the machine's speed drifts. A cost that falls on every piece
alike, such as a hook on calls, does not show here, and does in `lanes`.
"""

import itertools
import statistics
import time
from array import array

from benchmarks import commands, harness, workloads
from benchmarks.commands import BARE
from benchmarks.harness import mean_and_error, ratios

_NUMBERS = 500  # for a piece of about 0.2 ms, so that about one in 50 meets a sample
_NEIGHBOURS = 25
_WARM_UP_S = 0.2
_RUN_S = 1


def _time_pieces(piece: workloads.Burst, seconds: float) -> list[float]:
    stamps = array("d", [time.perf_counter()])
    while stamps[-1] < stamps[0] + seconds:
        piece()
        stamps.append(time.perf_counter())
    return [after - before for before, after in itertools.pairwise(stamps)]


def print_slowdown() -> None:
    piece = workloads.cpu_bound(_NUMBERS)
    _time_pieces(piece, _WARM_UP_S)
    times = _time_pieces(piece, _RUN_S)
    groups = (times[start : start + _NEIGHBOURS] for start in range(0, len(times), _NEIGHBOURS))
    print(sum(times) / sum(statistics.median(group) * len(group) for group in groups))


def default_capture(rounds: int, folder: str) -> None:
    code = "from benchmarks.pauses import print_slowdown; print_slowdown()"
    ways, rows = commands.default_captures(folder), []
    for cores, limit in commands.core_limits().items():
        slowdowns: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(max(rounds // 5, 2)):
            for name, prefix in ways.items():
                slowdowns[name].append(harness.fresh(code, *limit, *prefix))
        bare = slowdowns.pop(BARE)
        factors = {name: ratios(found, bare) for name, found in slowdowns.items()}
        factors["(pauses with no tool: the machine's noise)"] = bare
        for name, found in factors.items():
            percents = [100 * (factor - 1) for factor in found]
            rows.append((cores, name, harness.spread(percents), mean_and_error(percents, 2)))
    heads = ("", "", "% slower", "the mean, and twice its standard error")
    harness.table("A CPU-bound Python job in a default capture", heads, rows)
