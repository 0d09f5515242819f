"""Measures each recording process's CPU, memory and I/O, from outside."""

import contextlib
import os
import time
from collections.abc import Callable
from itertools import chain

import psutil

from forksafe_prof._base import procfs
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._control.local import readings
from forksafe_prof._control.local.load import Load
from forksafe_prof._control.local.memory import MemoryWatch
from forksafe_prof._control.local.programs import Programs
from forksafe_prof._control.local.thinning import Thinning
from forksafe_prof._native import core
from forksafe_prof._spool import disk, layout
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.keeper import SpoolKeeper
from forksafe_prof._spool.segments import namespace_of, segments_by_worker

_PERIOD_NS = 100 * MS_NS
_SLOW_PERIOD_NS = SECOND_NS
_ROUND_BYTES = 3 * 4096  # what one more row in each of a worker's files can add to them
# Measuring takes CPU time that the job may need. Its period grows, up to the slow one, to keep it under the
# first share of all the cores that we may use; and further, to keep it under the second share of one core.
_SHARE_OF_ALL_CORES, _SHARE_OF_ONE_CORE = 0.003, 0.1
_SHARE_FOR_SEARCHES = 0.005  # of one core


def _period_ns(cost_ns: int, age_ns: int) -> int:
    # A rate needs two readings, so one costly reading must not leave a short capture without a second.
    frugal_ns = min(cost_ns / _SHARE_OF_ALL_CORES / len(os.sched_getaffinity(0)), _SLOW_PERIOD_NS, age_ns)
    return round(max(_PERIOD_NS, frugal_ns, cost_ns / _SHARE_OF_ONE_CORE))


class ResourceMonitor:
    """It also has the spool thinned, and repaired if somebody deletes its files. `warn` is told of both."""

    def __init__(self, capture: Capture, warn: Callable[[str], None] = lambda message: None) -> None:
        self._capture = capture
        self._keeper = SpoolKeeper(capture, warn)
        self._thinning = Thinning(capture, warn)
        self._readings = readings.Readings(capture)
        self._processes: dict[str, psutil.Process] = {}
        self._ended: set[str] = set()  # for as long as they have segments
        self.worker_count = 0
        self._due_ns = 0
        self._rings_are_swept = False  # `owner.begin` may have had no time for all of them
        self._load = Load()
        self._memory = MemoryWatch()
        self._segments_seen = 0
        self._search_due_ns = 0
        self.programs = Programs()
        # For workers in other pid namespaces: their pids as we see them, which the daemon tells us.
        self.visible_pids: dict[str, int] = {}

    def has_ended(self, worker: str) -> bool:
        return worker in self._ended

    def watch(self) -> int:
        """Takes the readings that are due. Returns when to call it again."""
        due_ns, now_ns = self.measure_if_due(), core.now_ns()
        if self._memory.is_turn(now_ns) and now_ns >= self._search_due_ns:
            self._search_for_workers(now_ns)
        return min(due_ns, self._memory.read(now_ns))

    def settle(self) -> None:
        """Before an export: ends any round of thinning, and saves the readings that are still held."""
        self._thinning.stop()
        with contextlib.suppress(OSError):
            self._save_memory()
            now_ns = min(core.now_ns(), self._capture.control.end_ns())
            self._readings.thin(now_ns, may_touch_ended=True, is_last=True)

    def _has_room_for(self, workers: int) -> bool:
        return self._capture.control.disk_room(os.fsencode(self._capture.path)) >= workers * _ROUND_BYTES

    def _search_for_workers(self, now_ns: int) -> None:
        """Between the rounds too, since a worker's first reading should show it as it began."""
        if (made := self._capture.segments_made()) != self._segments_seen:
            began_cpu_ns = time.thread_time_ns()
            with contextlib.suppress(OSError):
                self._adopt_new(segments_by_worker(self._capture.path))
            self._segments_seen = made
            self._search_due_ns = now_ns + round((time.thread_time_ns() - began_cpu_ns) / _SHARE_FOR_SEARCHES)

    def measure_if_due(self) -> int:
        """One round over all workers. Returns the next due time."""
        began_ns = core.now_ns()
        if began_ns >= self._due_ns:
            began_cpu_ns = time.thread_time_ns()
            if not self._keeper.check(chain(self._processes, self._ended)):
                self._due_ns = began_ns + _PERIOD_NS
                return self._due_ns
            self._rings_are_swept = self._rings_are_swept or disk.sweep_rings(self._keeper.directory)
            try:
                self._measure_all()
                self._readings.thin(began_ns, may_touch_ended=not self._thinning.pids)
                self._thinning.advance(began_ns)
            except OSError:
                pass  # the disk is full or the spool has gone, which the next call finds
            cost_ns = time.thread_time_ns() - began_cpu_ns
            self._due_ns = began_ns + _period_ns(cost_ns, began_ns - self._capture.start_ns)
        return self._due_ns

    def _measure_all(self) -> None:
        segments = segments_by_worker(self._capture.path)
        if not self._has_room_for(sum(not self.has_ended(worker) for worker in segments)):
            self._capture.control.stop(layout.STOP_DISK)
            return
        if not self._capture.steps:  # a `StepWatch` asks about those whose files were deleted, too
            self._ended &= set(segments)
        self._adopt_new(segments)
        for worker, process in list(self._processes.items()):
            try:
                self._measure(worker, process)
            except psutil.Error:
                self._note_end(worker)
        self._save_memory()
        pids = {worker: process.pid for worker, process in self._processes.items()}
        roots = (pid for pid, seen_ns in self._capture.selection.roots if procfs.is_alive(pid, seen_ns))
        others = self.programs.look(set(pids.values()), roots) + self._thinning.pids
        for worker, row in self._load.look(pids, others).items():
            self._readings.append(worker, readings.LOAD, row)

    def _note_end(self, worker: str) -> None:
        del self._processes[worker]
        self._ended.add(worker)
        self._memory.remove(worker)
        self._readings.note_end(worker, core.now_ns())

    def _save_memory(self) -> None:
        if self._has_room_for(len(held := self._memory.take_rows())):
            for worker, rows in held.items():
                self._readings.append(worker, readings.MEMORY, rows)

    def _adopt_new(self, segments: dict[str, list[str]]) -> None:
        for worker, paths in segments.items():
            if worker not in self._processes and worker not in self._ended:
                self._adopt(worker, paths[0])
                if process := self._processes.get(worker):
                    self._memory.add(worker, process.pid)

    def _adopt(self, worker: str, segment: str) -> None:
        pid, birth_ns = layout.split_worker_id(worker)
        if namespace_of(segment) != self._capture.namespace and not (pid := self.visible_pids.get(worker, 0)):
            return
        # After an exec, the pid's figures belong to the new program.
        for earlier, process in list(self._processes.items()):
            if process.pid == pid:
                if layout.split_worker_id(earlier)[1] > birth_ns:
                    pid = 0
                else:
                    self._note_end(earlier)
        self.worker_count += 1
        with contextlib.suppress(psutil.Error):
            if pid and procfs.is_alive(pid, birth_ns):
                self._processes[worker] = psutil.Process(pid)
                return
        self._ended.add(worker)

    def _measure(self, worker: str, process: psutil.Process) -> None:
        with process.oneshot():
            cpu, resident = process.cpu_times(), process.memory_info().rss
            try:
                io = process.io_counters()
                read, written = io.read_chars, io.write_chars
            except (psutil.AccessDenied, AttributeError):  # the kernel may keep no I/O figures
                read = written = 0
        if not resident or not process.is_running():
            raise psutil.NoSuchProcess(process.pid)
        reading = (core.now_ns(), round((cpu.user + cpu.system) * SECOND_NS), resident, read, written)
        if not self._capture.has_ended():
            self._readings.append(worker, readings.RESOURCES, layout.RESOURCES.pack(*reading))
