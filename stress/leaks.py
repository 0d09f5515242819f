"""Compares the long-lived processes at rest, before and after a storm: the parent, helpers and daemon."""

import contextlib
import functools
from collections import Counter
from pathlib import Path

import psutil

from forksafe_prof._base.procfs import WITNESS_LABEL
from stress.supervisor import Supervisor
from stress.watchdog import is_running

# Allocators keep freed memory, and the first capture builds things once. Neither grows with the forks.
_MOST_GROWTH_KIB = 2048
_MOST_NEW_OBJECTS = 2000
_SETTLE_S = 3
_COUNTED = ("descriptors", "threads", "mappings")

Readings = dict[psutil.Process, Counter[str]]


def _read(supervisor: Supervisor, processes: list[psutil.Process]) -> Readings:
    readings = {}
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_text()
            memory = process.memory_info()
            readings[process] = Counter(
                descriptors=process.num_fds(),
                threads=process.num_threads(),
                mappings=maps.count(f"{supervisor.home}/"),
                kib=(memory.rss - memory.shared) // 1024,
            )
    return readings


def _is_asleep(process: psutil.Process) -> bool:
    """None of its threads is running, or waiting for a core."""
    try:
        stats = [path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/stat")]
    except OSError:  # a thread has just ended
        return False
    return all(stat.rpartition(")")[2].split()[0] in "SZ" for stat in stats)


def _is_of_fsprof_run(process: psutil.Process) -> bool:
    words = process.cmdline()[1:4]
    return words == ["-m", "forksafe_prof", "run"] or WITNESS_LABEL in words


def baseline(supervisor: Supervisor) -> Readings:
    """Waits for two like readings, because a process may be connecting or have a file open for a moment."""
    processes = [process for process in supervisor.processes() if not _is_of_fsprof_run(process)]
    readings = _read(supervisor, processes)
    while True:
        supervisor.wait(bool, timeout_s=0.06)
        for process in processes:
            supervisor.wait(functools.partial(_is_asleep, process))
        earlier, readings = readings, _read(supervisor, processes)
        if not any(_growth(earlier, readings)[k] or _growth(readings, earlier)[k] for k in _COUNTED):
            return readings


def _growth(before: Readings, after: Readings) -> Counter[str]:
    return sum((after[process] - before[process] for process in after if process in before), Counter())


def compare(supervisor: Supervisor, before: Readings, parent: int) -> None:
    """What a capture holds is let go within a tick of its end. A leak is what stays."""
    after: Readings = {}

    def has_settled() -> bool:
        nonlocal after
        after = _read(supervisor, list(filter(is_running, before)))  # a fault may have ended the daemon
        return not any(_growth(before, after)[kind] for kind in _COUNTED)

    supervisor.note_progress(_SETTLE_S)
    supervisor.wait(has_settled, _SETTLE_S)
    for process, now in after.items():
        who, grown = " ".join(process.cmdline()[1:4])[:60], now - before[process]
        for kind in _COUNTED:
            supervisor.tally.miss(
                f"leaked_{kind}", f"{before[process][kind]} to {now[kind]}: {who}", grown[kind]
            )
        supervisor.tally.miss(
            "memory_leaks", f"{grown['kib']} KiB: {who}", int(grown["kib"] > _MOST_GROWTH_KIB)
        )
        figure = "memory_growth_kib" if process.pid == parent else "helper_growth_kib"
        supervisor.tally.figures[figure] = max(grown["kib"], supervisor.tally.figures.get(figure, 0))


def compare_objects(supervisor: Supervisor, before: int, after: int) -> None:
    """The parent's own count of allocated blocks, which is much finer than its resident size."""
    supervisor.tally.figures["object_growth"] = grown = after - before
    supervisor.tally.miss(
        "memory_leaks", f"{grown} more objects in the parent", int(grown > _MOST_NEW_OBJECTS)
    )
