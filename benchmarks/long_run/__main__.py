"""What hours of a busy job cost, and how right their report is: python -m benchmarks.long_run

The spool is made up from real samples (see spool.py), and is thinned as it grows. It needs numpy.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.long_run import recording
from benchmarks.long_run.spool import GrowingSpool
from benchmarks.long_run.truth import worst_error
from forksafe_prof._control.local.thinning import Pace
from forksafe_prof._thinning import rounds
from tests.perfetto import engine

_SLICE_S, _PACED_S = 15, 300
# In a process of its own, whose heap is like a command's.
_FINISH = """
import json, time
from forksafe_prof._export.export import finish
from forksafe_prof._report.top_functions import TopFunctions
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.observed import Observed
from forksafe_prof._thinning import rounds
capture, clocks = Capture({spool!r}), [(time.monotonic(), time.process_time())]
rounds.thin(capture, capture.control.end_ns())
clocks.append((time.monotonic(), time.process_time()))
finish(capture, Observed(), {path!r}, keeps_spool=True, listener=TopFunctions())
clocks.append((time.monotonic(), time.process_time()))
print(json.dumps(clocks))
"""


def _timed(start: list[float], end: list[float]) -> str:
    return f"{end[0] - start[0]:.1f} s ({end[1] - start[1]:.1f} s of CPU)"


def _grow(spool: GrowingSpool, seconds: int, round_s: int) -> dict[str, str]:
    """Rounds are paced as an owner paces them. Until near the end, they are at least `round_s` apart."""
    peak_bytes, thinning_s, pace = 0, 0.0, Pace()
    done_s = last_round_s = 0
    while done_s < seconds:
        is_near_end = seconds - done_s <= _PACED_S
        if pace.is_due(done_s * 10**9, 0) and (is_near_end or done_s - last_round_s >= round_s):
            began = time.process_time()
            rounds.thin(spool.capture, spool.now_ns)
            pace.note_round(done_s * 10**9, round((time.process_time() - began) * 1e9), 0, True)
            spool.readings.thin(spool.now_ns, may_touch_ended=True)
            thinning_s += time.process_time() - began
            last_round_s = done_s
        slice_s = _SLICE_S if is_near_end else min(max(round_s, _SLICE_S), seconds - _PACED_S - done_s)
        spool.grow(slice_s := min(slice_s, seconds - done_s))
        done_s += slice_s
        peak_bytes = max(peak_bytes, spool.capture.used_bytes())
    spool.readings.thin(spool.now_ns, may_touch_ended=True, is_last=True)
    spool.end()
    return {
        "samples": f"{sum(int(role.counts.sum()) for role in spool.roles.values()):,}",
        "peak spool": f"{peak_bytes / 1e6:.0f} MB",
        "thinning's CPU": f"{thinning_s:.0f} s ({thinning_s / seconds:.1%} of a core)",
    }


def _load_in_perfetto(path: Path) -> str:
    began = time.monotonic()
    try:
        errors = engine.errors(path)
    except (engine.EngineError, subprocess.TimeoutExpired) as error:
        return f"no: {str(error)[:200]}"
    return f"with {errors}" if errors else f"yes, in {time.monotonic() - began:.0f} s"


def _report(path: Path, top: int) -> tuple[dict, str, str]:
    """The report, its time and its peak memory."""
    command = [*harness.FSPROF, "report", "--json", f"--top={top}", str(path)]
    # A child's peak starts from that of the process that began it, so a small one does that.
    code = (
        "import json, resource, subprocess, time; began = time.monotonic()\n"
        f"printed = subprocess.check_output({command})\n"
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN)\n"
        "print(json.dumps([json.loads(printed), time.monotonic() - began, sum(usage[:2]), usage[2]]))"
    )
    report, wall_s, cpu_s, peak_kib = harness.fresh(code)
    return report, _timed([0, 0], [wall_s, cpu_s]), f"{peak_kib * 1024 / 1e6:.0f} MB"


def measure(spool: GrowingSpool, path: Path, seconds: int, round_s: int, loads: bool) -> dict[str, str]:
    found = _grow(spool, seconds, round_s)
    start, thinned, end = harness.fresh(_FINISH.format(spool=spool.capture.path, path=str(path)))
    found |= {
        "last round": _timed(start, thinned),
        "export": _timed(thinned, end),
        "both": _timed(start, end),
    }
    found["trace"] = f"{path.stat().st_size / 1e6:.0f} MB"
    if loads:
        found["Perfetto loads it"] = _load_in_perfetto(path)
    _, found["report"], found["report's memory"] = _report(path, 5)
    roles = {role["role"]: role for role in _report(path, 1000)[0]["roles"]}
    for name, replay in spool.roles.items():
        points, (table, (function, _, line), kind, state) = worst_error(roles[name], replay.truth())
        found[f"worst error, {name}"] = f"{points:.3f} points ({kind} {state} of {table} {function}:{line})"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--workers", type=int, default=32)
    parser.add_argument(
        "--round", type=int, default=0, help="the least seconds between two rounds, for a quicker run"
    )
    parser.add_argument("--record", type=float, default=20, help="seconds of the real run")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the spools and traces; its real run is reused"
    )
    parser.add_argument("--no-perfetto", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        os.environ["FSPROF_DIR"] = f"{temporary}/home"
        if not (real := folder / "real.json").exists():
            recording.record(real, options.record)
        parent, worker = recording.read(real)
        depth = sum(len(worker.states[state].frames) for state in worker.looks) / len(worker.looks)
        stacks = {state.frames for state in worker.states}
        print(f"{len(stacks):,} real stacks, {depth:.0f} frames deep on average")
        for hours in options.hours:
            spool = GrowingSpool(f"{folder}/{hours:g}h", parent, worker, options.workers)
            path, seconds = folder / f"{hours:g}h.json", round(hours * 3600)
            found = measure(spool, path, seconds, options.round, not options.no_perfetto)
            harness.table(f"{options.workers} workers", ["hours", f"{hours:g}"], list(found.items()))


if __name__ == "__main__":
    main()
