"""Finds the descendants of a capture's roots that take no part in it, so that the result can name them."""

from __future__ import annotations

import os

from forksafe_prof._base import procfs
from forksafe_prof._base.fields import Fields
from forksafe_prof._base.units import MS_NS
from forksafe_prof._native import core
from forksafe_prof._spool import layout
from forksafe_prof._spool.segments import namespace_of, segments_by_worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from forksafe_prof._spool.capture import Capture

# A younger process may be between fork and exec, or not have reached its .pth entry.
_NEWBORN_NS = 500 * MS_NS


def why_silent(pid: int) -> str:
    found = procfs.stat(pid)
    if found and found.state in "Tt":
        return "it is stopped"
    return "it did not answer: it may be stuck in a fork, or unable to start a thread"


class DescendantScan:
    def __init__(self, directory: str, capture: Capture, python_only: bool) -> None:
        self._directory = directory
        self._capture = capture
        self._python_only = python_only
        self._tree = procfs.ProcessTree()
        self._segments: dict[str, list[str]] = {}
        self._unarmed: dict[int, Fields] = {}
        self._silent: dict[int, tuple[Fields, int]] = {}
        self._scanned_ns = 0

    def scan(self) -> int:
        """Returns how many armed descendants have not joined yet."""
        self._scanned_ns = core.now_ns()
        self._segments = segments_by_worker(self._capture.path)
        joined = {layout.split_worker_id(worker)[0] for worker in self._segments}
        joined |= {loss.pid for loss in self._capture.losses()[0]} | {os.getpid()}
        self._silent = {}
        for pid in joined & self._unarmed.keys():  # it was seen before it armed
            del self._unarmed[pid]
        self._tree.look()
        for root, _ in self._capture.selection.roots:
            for process in self._tree.descendants(root):
                if process.pid not in joined:
                    self._look_at(process)
        return len(self._silent)

    def _look_at(self, process: procfs.Stat) -> None:
        info = procfs.ProcessInfo(process.pid)
        if not any(info.argv):
            return  # it is ending
        self._unarmed.pop(process.pid, None)
        entry = {"pid": str(process.pid), "ppid": str(process.ppid), "role": os.path.basename(info.argv[0])}
        entry["command"] = " ".join(info.argv)
        if info.is_armed_for(self._directory):
            inner = procfs.inner_pid(process.pid)
            if inner and not self._capture.selection.run:
                self._unarmed[process.pid] = entry | {"outcome": "skipped", "reason": _OTHER_NAMESPACE}
            elif not (inner and self._has_joined(*inner)):
                self._silent[process.pid] = (entry, process.start_ns)
        elif info.directory is not None:
            reason = f"it is armed with another FSPROF_DIR, {info.directory}"
            self._unarmed[process.pid] = entry | {"outcome": "skipped", "reason": reason}
        elif (info.is_python or not self._python_only) and not info.is_fsprof:
            reason = _NOT_ARMED if info.is_python else "it is not a Python process"
            self._unarmed[process.pid] = entry | {"outcome": "skipped", "reason": reason}

    def _has_joined(self, pid: int, namespace: int) -> bool:
        return any(
            layout.split_worker_id(worker)[0] == pid and namespace_of(paths[0]) == namespace
            for worker, paths in self._segments.items()
        )

    def missing(self) -> list[Fields]:
        silent = [
            entry | {"outcome": "unresponsive", "reason": why_silent(pid)}
            for pid, (entry, start_ns) in self._silent.items()
            if self._scanned_ns - start_ns > _NEWBORN_NS
        ]
        return [*self._unarmed.values(), *silent]


_OTHER_NAMESPACE = "it is in a pid namespace of its own; `fsprof run` and `fsprof trace --job` reach it there"
_NOT_ARMED = (
    "it is not armed: it began before its parent was armed, was forked from C, "
    "or runs with -S, without FSPROF=1 or in a Python that lacks forksafe-prof"
)
