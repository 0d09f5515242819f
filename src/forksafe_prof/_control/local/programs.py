"""Watches for workers' children that are not Python. One that lives between two looks is missed."""

import os
from collections.abc import Iterable

from forksafe_prof._base import procfs
from forksafe_prof._base.fields import Fields
from forksafe_prof._native import core

_MOST = 100_000


class Programs:
    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], Fields] = {}  # by pid and start time
        self._tree = procfs.ProcessTree()

    def all(self) -> list[Fields]:
        return list(self._seen.values())

    def look(self, workers: set[int], roots: Iterable[int] = ()) -> list[int]:
        """Returns the pids of the job's other processes: the roots, and all below those or a worker."""
        # Read the time before the scan: a process that the scan finds was alive then, and may not be after.
        now_ns = core.now_ns()
        self._tree.look()
        others = []
        for worker in workers:
            for member in self._tree.descendants(worker, but=workers):
                self._note(member, worker, now_ns)
                others.append(member.pid)
        for root in roots:
            others += [root, *(member.pid for member in self._tree.descendants(root, but=workers))]
        return others

    def _note(self, process: procfs.Stat, worker: int, now_ns: int) -> None:
        key = (process.pid, process.start_ticks)
        if key not in self._seen:
            info = procfs.ProcessInfo(process.pid)
            if info.is_python or not any(info.argv) or len(self._seen) >= _MOST:
                return
            self._seen[key] = {
                "pid": str(process.pid),
                "ppid": str(process.ppid),
                "under": str(worker),
                "name": os.path.basename(info.argv[0]),
                "command": " ".join(info.argv),
                "start_ns": str(process.start_ns),
            }
        self._seen[key]["end_ns"] = str(max(now_ns, process.start_ns))
        self._seen[key]["cpu_ns"] = str(process.cpu_ns)
