"""The storms, and the course of one run."""

import json
from dataclasses import dataclass

from stress import captures, leaks
from stress.arena import Arena
from stress.audit import Audit, Ledger, Window
from stress.flight import Snapshots

# armed: beside a daemon, recording nothing. whole: under `fsprof run`. windows: `fsprof trace` at random.
# faults: windows, each with a fault. off: FSPROF=0, to tell a fault of Python's from one of ours.
# flight: windows, beside the flight recorder and its snapshots.
MODES = ("armed", "whole", "windows", "faults", "flight", "off")
_USUAL = MODES[:3]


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


def run(arena: Arena, storm: Storm, seed: str, count: int, plant: str | None) -> None:
    mode = arena.tally.mode
    has_daemon = mode in ("armed", "windows", "faults", "flight")
    if has_daemon:
        arena.start_daemon()
    orders = {"seed": seed, "ways": storm.ways, "count": count, "plant": plant}
    orders |= {"single_threaded": storm.single_threaded, "has_daemon": has_daemon}
    snapshots = Snapshots(arena) if mode == "flight" else None
    arena.start_job("driver", json.dumps(orders), mode=mode, **(snapshots.environment if snapshots else {}))
    try:
        parent = arena.await_marker("warm")
        before = leaks.baseline(arena)
        arena.mark("go")
        windows = _weather(arena, seed, parent, snapshots)
        arena.mark("calm")
        arena.await_marker("resting")
        leaks.compare(arena, before, parent)
        arena.mark("leave")
        arena.finish_job(patience_s=count / 200)  # `fsprof run` now exports every child
    finally:
        ledger = Ledger(arena.folder / "ledger")
        ledger.count(arena.tally)
    if overruns := ledger.done["overruns"]:
        arena.tally.counts["overruns"] += overruns
        too_many = overruns > 1 + ledger.forks // 10_000
        arena.tally.miss("fork_warnings", f"{overruns} forks waited out their deadline", overruns * too_many)
    leaks.compare_objects(arena, *ledger.objects)
    if snapshots:
        snapshots.audit(ledger)
    arena.check_output()
    arena.check_leftovers()
    for window in windows:
        if window.path.exists():
            Audit(ledger, window, arena.tally).run(arena.traces_calls)
        else:
            arena.tally.miss("failed_captures", f"{window.path.name} was not written")


def _weather(arena: Arena, seed: str, parent: int, snapshots: Snapshots | None) -> list[Window]:
    """Returns once the parent has started all its children and no capture is under way."""
    kinds = {"windows": captures.ENDINGS, "flight": captures.ENDINGS, "faults": captures.FAULTS}.get(
        arena.tally.mode
    )
    if not kinds:
        arena.mark("plant")
        arena.mark("enough")
        arena.await_marker("done")
        return [Window(arena.folder / "whole.json", must_hold=parent)] if arena.tally.mode == "whole" else []
    series = captures.Captures(arena, seed, parent, kinds)
    look_back = snapshots.take_one if snapshots else lambda: None
    for _ in kinds:
        series.take_one()
        look_back()
    arena.mark("enough")
    arena.wait(lambda: arena.has("done"), timeout_s=0.2)
    while not arena.has("done"):
        series.take_one()
        look_back()
    look_back()
    if not arena.daemons():  # the count of descriptors began with a connection
        arena.start_daemon()
    return series.windows
