"""Decides when to read each worker's memory, so that the cost is bounded however large the job is.

A *reading* takes the kernel's counters, which is cheap and does not disturb the process. A *walk* also takes
its private size, which is neither. A process that keeps growing is *followed*: it is read more often than it
is sampled, so that the report can tell which of two functions that take turns makes it grow.
"""

import contextlib
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from forksafe_prof._base import procfs
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._control.local.private_memory import Sizes, read_sizes
from forksafe_prof._native import core
from forksafe_prof._spool import layout

_TURN_NS = 50 * MS_NS
_READ_PERIOD_NS = 100 * MS_NS
_READS_IN_A_TURN = 4
_FIRST_READS_IN_A_TURN = 16

_WALK_SHARE, _WALK_RESERVE_NS = 0.01, 200 * MS_NS  # of one core, for all processes together
_EARLY_WALKS = 12
_WALKS_IN_A_TURN_NS = 10 * MS_NS
_WALK_DEADLINE_NS, _MOST_LATE_WALKS = 50 * MS_NS, 8
_MOST_STRETCH = 8
# Between two walks of a process, in lengths of the last.
_FORKED_GAP, _CHANGING_GAP, _OVERDUE_GAP, _QUIET_GAP = 30, 100, 250, 1000

_FOLLOW_PERIOD_NS = 4 * MS_NS
_FOLLOW_SHARE, _FOLLOW_RESERVE_NS = 0.002, 400 * MS_NS  # one process may take half of each
_MOST_FOLLOWED = 2
_RISE_BYTES = 10**6  # a new high counts once it is this far above the last
_RISING_TO_FOLLOW_NS, _LONGEST_PAUSE_NS = 250 * MS_NS, SECOND_NS


class _Allowance:
    """CPU time that builds up at a share of the wall time, to at most a reserve. It starts full."""

    def __init__(self, share: float, reserve_ns: int) -> None:
        self._share, self._reserve_ns = share, reserve_ns
        self._full_at_ns = 0.0

    def left_ns(self, now_ns: int) -> float:
        return self._reserve_ns - max(self._full_at_ns - now_ns, 0) * self._share

    def spend(self, now_ns: int, cost_ns: int) -> None:
        self._full_at_ns = max(self._full_at_ns, now_ns) + cost_ns / self._share


class _Reading(NamedTuple):
    time_ns: int
    stat: procfs.Stat
    resident: int
    anonymous: int

    def as_row(self, sizes: tuple[int, int, int] = (0, 0, 0)) -> bytes:
        return layout.MEMORY.pack(self.time_ns, self.anonymous, self.stat.faults * procfs.PAGE_BYTES, *sizes)


class _Walk(threading.Thread):
    """A walk waits for the process's mmap lock, which any of its threads can hold while stuck in the kernel.

    Only a fatal signal ends that wait, so it needs a thread that we can leave behind.
    """

    def __init__(self, pid: int, reading: _Reading) -> None:
        super().__init__(daemon=True)
        self._pid, self.reading = pid, reading
        self.sizes: Sizes | None = None
        self.cost_ns = self.length_ns = 0

    def run(self) -> None:
        began_ns = core.now_ns()
        self.sizes = read_sizes(self._pid, self.reading.resident, self.reading.anonymous)
        self.cost_ns = time.thread_time_ns()
        # It holds up the process while it waits for a core, too. The cap is for one long stall.
        self.length_ns = min(max(core.now_ns() - began_ns, self.cost_ns), _MOST_STRETCH * self.cost_ns)


@dataclass(eq=False)
class _Watched:
    worker: str
    pid: int
    added_ns: int
    following: _Allowance
    rows: list[bytes] = field(default_factory=list)
    turn_ns: int = 0
    latest: _Reading | None = None
    walked: _Reading | None = None  # taken for its last walk
    walks: int = 0
    walk_cost_ns: int = 0
    walk_length_ns: int = 0
    highs: dict[str, int] = field(default_factory=dict)
    rising_since_ns: int = 0  # with no long pause
    rose_ns: int = 0

    def wants_walk(self, now_ns: int, workers: int) -> bool:
        latest, walked = self.latest, self.walked
        if not latest:
            return False
        if not walked:
            return True
        change = abs(latest.anonymous - walked.anonymous)
        if latest.stat.is_forked:  # a copy of one of its parent's pages shows only as a fault
            change = max(change, (latest.stat.faults - walked.stat.faults) * procfs.PAGE_BYTES)
        age_ns = now_ns - walked.time_ns
        if change < max(latest.anonymous / 100, _RISE_BYTES):  # other processes can still have changed it
            return age_ns >= max(_QUIET_GAP * workers * self.walk_cost_ns, SECOND_NS)
        gap = _FORKED_GAP if latest.stat.is_forked else _CHANGING_GAP
        return age_ns >= max(gap * self.walk_length_ns, _TURN_NS)

    def is_urgent(self, now_ns: int) -> bool:
        """Half of the reserve is kept for a process's first walks, and for one that is long overdue."""
        if not self.walked or self.walks < _EARLY_WALKS:
            return True
        return now_ns - self.walked.time_ns >= _OVERDUE_GAP * self.walk_cost_ns

    def note_walk(self, walk: _Walk) -> None:
        self.walked, self.walk_cost_ns, self.walk_length_ns = walk.reading, walk.cost_ns, walk.length_ns
        self.walks += 1
        if walk.sizes and self.latest:
            self.note_size("private", walk.sizes.private, self.latest.time_ns)
            self.rows[-1:] = [self.latest.as_row(walk.sizes)]  # in place of its row, if we still hold that

    def note_size(self, kind: str, size: int, now_ns: int) -> None:
        if size >= self.highs.setdefault(kind, size) + _RISE_BYTES:
            if now_ns - self.rose_ns > _LONGEST_PAUSE_NS:
                self.rising_since_ns = now_ns
            self.highs[kind], self.rose_ns = size, now_ns

    def is_growing(self, now_ns: int) -> bool:
        has_lasted = self.rose_ns - self.rising_since_ns >= _RISING_TO_FOLLOW_NS
        return has_lasted and now_ns - self.rose_ns <= _LONGEST_PAUSE_NS


class MemoryWatch:
    def __init__(self) -> None:
        self._live: dict[str, _Watched] = {}
        self._ended: dict[str, _Watched] = {}  # until their rows are taken
        self._followed: list[_Watched] = []
        self._walks: dict[_Watched, _Walk] = {}  # between turns, only those that are late
        self._turn_ns = 0
        self._walking = _Allowance(_WALK_SHARE, _WALK_RESERVE_NS)
        self._following = _Allowance(_FOLLOW_SHARE, _FOLLOW_RESERVE_NS)

    def add(self, worker: str, pid: int) -> None:
        following = _Allowance(_FOLLOW_SHARE / 2, _FOLLOW_RESERVE_NS // 2)
        self._live[worker] = _Watched(worker, pid, core.now_ns(), following)

    def remove(self, worker: str) -> None:
        if watched := self._live.pop(worker, None):
            self._ended[worker] = watched
            self._followed = [each for each in self._followed if each is not watched]

    def take_rows(self) -> dict[str, bytes]:
        """Each worker's `layout.MEMORY` rows since the last call."""
        rows = {}
        for worker, watched in (self._live | self._ended).items():
            if watched.rows:
                rows[worker], watched.rows = b"".join(watched.rows), []
        self._ended = {}
        return rows

    def is_turn(self, now_ns: int) -> bool:
        return now_ns >= self._turn_ns

    def read(self, now_ns: int) -> int:
        """Returns when to call it again."""
        if self.is_turn(now_ns):
            self._turn_ns = now_ns + _TURN_NS
            self._read_some(now_ns)
            self._walk_some(now_ns)
            self._choose_followed(now_ns)
        else:
            for watched in self._followed:
                began_ns = time.thread_time_ns()
                self._read(watched)
                cost_ns = time.thread_time_ns() - began_ns
                self._following.spend(now_ns, cost_ns)
                watched.following.spend(now_ns, cost_ns)
        return min(self._turn_ns, now_ns + _FOLLOW_PERIOD_NS) if self._followed else self._turn_ns

    def _read_some(self, now_ns: int) -> None:
        """New workers come first, since they may not live long. Then those that have waited longest."""
        waiting = sorted(self._live.values(), key=lambda watched: watched.turn_ns)
        new = [watched for watched in waiting if not watched.turn_ns]
        old = waiting[len(new) :][:_READS_IN_A_TURN]
        for watched in new[:_FIRST_READS_IN_A_TURN] + old:
            if now_ns - watched.turn_ns >= _READ_PERIOD_NS:
                watched.turn_ns = now_ns
                self._read(watched)

    def _walk_some(self, now_ns: int) -> None:
        self._collect_walks()
        if (first_left_ns := self._walking.left_ns(now_ns)) <= 0 or len(self._walks) >= _MOST_LATE_WALKS:
            return
        wanting = (watched for watched in self._live.values() if watched.wants_walk(now_ns, len(self._live)))
        for watched in sorted(
            wanting, key=lambda each: each.walked.time_ns if each.walked else each.added_ns
        ):
            kept_ns = 0 if watched.is_urgent(now_ns) else _WALK_RESERVE_NS / 2
            has_time = self._walking.left_ns(now_ns) > max(first_left_ns - _WALKS_IN_A_TURN_NS, kept_ns)
            if has_time and watched not in self._walks:
                self._walk(watched)
                if core.now_ns() - now_ns >= _TURN_NS:
                    return

    def _choose_followed(self, now_ns: int) -> None:
        def has_time(watched: _Watched) -> bool:
            """Once an allowance is spent, it waits for enough to follow for some time at a stretch."""
            least_ns = 0 if watched in self._followed else _FOLLOW_RESERVE_NS / 20
            return min(self._following.left_ns(now_ns), watched.following.left_ns(now_ns)) > least_ns

        wanted = (
            watched for watched in self._live.values() if watched.is_growing(now_ns) and has_time(watched)
        )
        self._followed = sorted(wanted, key=lambda watched: watched not in self._followed)[:_MOST_FOLLOWED]

    def _read(self, watched: _Watched) -> _Reading | None:
        try:
            resident, shared = procfs.resident_bytes(watched.pid)
            stat = procfs.stat(watched.pid)
        except OSError:
            return None
        if (
            not stat
            or not resident
            or (watched.latest and watched.latest.stat.start_ticks != stat.start_ticks)
        ):
            self.remove(watched.worker)
            return None
        reading = watched.latest = _Reading(core.now_ns(), stat, resident, resident - shared)
        watched.note_size("anonymous", reading.anonymous, reading.time_ns)
        watched.rows.append(reading.as_row())
        return reading

    def _walk(self, watched: _Watched) -> None:
        began_ns = time.thread_time_ns()
        if not (reading := self._read(watched)):
            return
        walk = self._walks[watched] = _Walk(watched.pid, reading)
        with contextlib.suppress(RuntimeError):  # the limit on threads is reached, so it has no result
            walk.start()
            walk.join(_WALK_DEADLINE_NS / SECOND_NS)
        self._walking.spend(reading.time_ns, time.thread_time_ns() - began_ns)
        self._collect_walks()

    def _collect_walks(self) -> None:
        for watched, walk in list(self._walks.items()):
            if not walk.is_alive():
                del self._walks[watched]
                self._walking.spend(walk.reading.time_ns, walk.cost_ns)
                if watched.worker in self._live:  # after an exec, the sizes may be the new program's
                    watched.note_walk(walk)
