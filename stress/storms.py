"""The storms, and the course of one run."""

import json
from dataclasses import dataclass

from stress import captures, leaks
from stress.audit import AskedWindow, Audit, Ledger
from stress.flight import Snapshots
from stress.supervisor import Supervisor

# armed: beside a daemon, recording nothing. whole: under `fsprof run`. windows: `fsprof trace` at random.
# faults: windows, each with a fault. off: FSPROF=0, to tell a fault of Python's from one of ours.
# flight: windows, beside the flight recorder and its snapshots.
MODES = ("armed", "whole", "windows", "faults", "flight", "off")
_USUAL = MODES[:3]
_CAPTURE_KINDS = {"windows": captures.ENDINGS, "flight": captures.ENDINGS, "faults": captures.FAULTS}


@dataclass(frozen=True)
class Storm:
    ways: dict[str, int]  # rounds in stress.job, with their weights
    children: dict[str, int]  # by mode, in a full run
    single_threaded: bool = False  # so any "multi-threaded" warning is the profiler's doing


_FORKS = {
    "forks.plain": 4,
    "forks.on_terminal": 1,
    "forks.in_span": 2,
    "forks.in_guard": 2,
    "forks.from_c": 2,
    "forks.from_signal_handler": 2,
}
_POOLS = {"pools.pool": 1, "pools.terminated_pool": 1, "pools.executor": 1, "pools.forked_process": 4}
_INTERPRETERS = {
    "pools.forkserver": 8,
    "pools.spawn": 1,
    "programs.python": 1,
    "programs.python_with_preexec": 1,
    "programs.not_python": 3,
}
STORMS = {
    "forks": Storm(_FORKS, dict.fromkeys(_USUAL, 22_000), single_threaded=True),
    "chains": Storm({"forks.chain": 1}, dict.fromkeys(_USUAL, 2000), single_threaded=True),
    "threads": Storm({"forks.four_threads": 1}, dict.fromkeys(_USUAL, 4000)),
    "pools": Storm(_POOLS, dict.fromkeys(_USUAL, 1000)),
    "interpreters": Storm(_INTERPRETERS, dict.fromkeys(_USUAL, 600)),
    "short-programs": Storm({"programs.short_programs": 1}, {"armed": 1000, "whole": 100, "windows": 200}),
    "faults": Storm(_FORKS | {"forks.chain": 1}, {"faults": 10_000}, single_threaded=True),
    "flight": Storm(_FORKS | {"forks.chain": 1, "forks.four_threads": 1}, {"flight": 4000}),
}


def run(supervisor: Supervisor, storm: Storm, seed: str, count: int, plant: str | None) -> None:
    mode = supervisor.tally.mode
    has_daemon = mode in ("armed", "windows", "faults", "flight")
    if has_daemon:
        supervisor.start_daemon()
    orders = {"seed": seed, "ways": storm.ways, "count": count, "plant": plant}
    orders |= {"single_threaded": storm.single_threaded, "has_daemon": has_daemon}
    snapshots = Snapshots(supervisor) if mode == "flight" else None
    supervisor.make_forks_wait()
    supervisor.start_job("driver", json.dumps(orders), mode=mode)
    try:
        parent = supervisor.await_marker("warm")
        before = leaks.baseline(supervisor)
        supervisor.mark("go")
        windows = _capture_until_done(supervisor, seed, parent, snapshots)
        supervisor.mark("captured")
        supervisor.await_marker("resting")
        leaks.compare(supervisor, before, parent)
        supervisor.mark("leave")
        supervisor.finish_job(patience_s=count / 200)  # `fsprof run` now exports every child
    finally:
        ledger = Ledger(supervisor.folder / "ledger")
        ledger.count(supervisor.tally)
    if overruns := ledger.done["overruns"]:
        supervisor.tally.counts["overruns"] += overruns
        too_many = overruns > 1 + ledger.forks // 10_000
        why = f"{overruns} forks waited out their deadline"
        supervisor.tally.miss("fork_warnings", why, overruns * too_many)
    leaks.compare_objects(supervisor, *ledger.objects)
    if snapshots:
        snapshots.audit(ledger)
    supervisor.check_output()
    supervisor.check_leftovers()
    for window in windows:
        if window.path.exists():
            Audit(ledger, window, supervisor.tally).run(supervisor.options.traces_calls)
        else:
            supervisor.tally.miss("failed_captures", f"{window.path.name} was not written")


def _capture_until_done(
    supervisor: Supervisor, seed: str, parent: int, snapshots: Snapshots | None
) -> list[AskedWindow]:
    """Returns once the parent has started all its children and no capture is under way."""
    mode = supervisor.tally.mode

    def plant() -> None:
        supervisor.mark("plant")
        supervisor.await_marker("planted")

    if not (kinds := _CAPTURE_KINDS.get(mode)):
        plant()
        supervisor.mark("enough")
        supervisor.await_marker("done")
        return [AskedWindow(supervisor.folder / "whole.json", must_hold=parent)] if mode == "whole" else []
    series = captures.CaptureSeries(supervisor, seed, parent, kinds)
    take_snapshot = snapshots.take_one if snapshots else lambda: None
    for _ in kinds:
        series.take_one(while_open=plant)
        take_snapshot()
    supervisor.mark("enough")
    supervisor.wait(lambda: supervisor.has("done"), timeout_s=0.2)
    while not supervisor.has("done"):
        series.take_one()
        take_snapshot()
    take_snapshot()
    if not supervisor.daemons():  # the count of descriptors began with a connection
        supervisor.start_daemon()
    return series.windows
