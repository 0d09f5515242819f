"""Compares the long-lived processes at rest, before and after a storm: the parent, helpers and daemon."""

import contextlib
from collections import Counter
from pathlib import Path

import psutil

from stress.arena import Arena
from stress.watchdog import is_running

# Allocators keep freed memory, and the first capture builds things once. Neither grows with the forks.
_MOST_GROWTH_KIB = 2048
_MOST_NEW_OBJECTS = 2000
_SETTLE_S = 3
_COUNTED = ("descriptors", "threads", "mappings")

Gauges = dict[psutil.Process, Counter[str]]


def _read(arena: Arena, processes: list[psutil.Process]) -> Gauges:
    gauges = {}
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_text()
            memory = process.memory_info()
            gauges[process] = Counter(
                descriptors=process.num_fds(),
                threads=process.num_threads(),
                mappings=maps.count(f"{arena.home}/"),
                kib=(memory.rss - memory.shared) // 1024,
            )
    return gauges


def baseline(arena: Arena) -> Gauges:
    """Waits for two like readings, because a process may be connecting or have a file open for a moment."""
    processes = [p for p in arena.processes() if p.cmdline()[1:4] != ["-m", "forksafe_prof", "run"]]
    gauges = _read(arena, processes)
    while True:
        arena.wait(bool, timeout_s=0.06)
        earlier, gauges = gauges, _read(arena, processes)
        if not any(_growth(earlier, gauges)[k] or _growth(gauges, earlier)[k] for k in _COUNTED):
            return gauges


def _growth(before: Gauges, after: Gauges) -> Counter[str]:
    return sum((after[process] - before[process] for process in after if process in before), Counter())


def compare(arena: Arena, before: Gauges, parent: int) -> None:
    """What a capture holds is let go within a tick of its end. A leak is what stays."""
    after: Gauges = {}

    def has_settled() -> bool:
        nonlocal after
        after = _read(arena, list(filter(is_running, before)))  # a fault may have ended the daemon
        return not any(_growth(before, after)[kind] for kind in _COUNTED)

    arena.note_progress(_SETTLE_S)
    arena.wait(has_settled, _SETTLE_S)
    for process, now in after.items():
        who, grown = " ".join(process.cmdline()[1:4])[:60], now - before[process]
        for kind in _COUNTED:
            arena.tally.miss(f"leaked_{kind}", f"{before[process][kind]} to {now[kind]}: {who}", grown[kind])
        arena.tally.miss("memory_leaks", f"{grown['kib']} KiB: {who}", int(grown["kib"] > _MOST_GROWTH_KIB))
        figure = "memory_growth_kib" if process.pid == parent else "helper_growth_kib"
        arena.tally.figures[figure] = max(grown["kib"], arena.tally.figures.get(figure, 0))


def compare_objects(arena: Arena, before: int, after: int) -> None:
    """The parent's own count of allocated blocks, which is much finer than its resident size."""
    arena.tally.figures["object_growth"] = grown = after - before
    arena.tally.miss("memory_leaks", f"{grown} more objects in the parent", int(grown > _MOST_NEW_OBJECTS))
