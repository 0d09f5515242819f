"""Decides when to read each worker's memory, so that the cost is bounded however large the job is.

A *reading* takes the kernel's counters, which is cheap and does not disturb the process. A *walk* also takes
its private size, which is neither. A process that keeps growing is *followed*: it is read more often than it
is sampled, so that the report can tell which of two functions that take turns makes it grow.
"""

import time
from dataclasses import dataclass, field

from forksafe_prof._base import procfs
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._control.local.private_memory import read_sizes
from forksafe_prof._native import core
from forksafe_prof._spool import layout

_TURN_NS = 50 * MS_NS
_READ_PERIOD_NS = 100 * MS_NS
_READS_IN_A_TURN = 4
_FIRST_READS_IN_A_TURN = 16

_WALK_SHARE, _WALK_RESERVE_NS = 0.01, 200 * MS_NS  # of one core, for all processes together
_WALKS_IN_A_TURN_NS = 10 * MS_NS
_FORKED_GAP, _CHANGING_GAP, _QUIET_GAP = (
    30,
    100,
    1000,
)  # between two walks of a process, in lengths of the last

_FOLLOW_PERIOD_NS = 4 * MS_NS
_FOLLOW_SHARE, _FOLLOW_RESERVE_NS = 0.002, 400 * MS_NS  # and one process may take half of each
_MOST_FOLLOWED = 2
_RISE_BYTES = 10**6  # a new high counts once it is this far above the last
_RISING_TO_FOLLOW_NS, _LONGEST_PAUSE_NS = 250 * MS_NS, SECOND_NS


class Allowance:
    """CPU time that builds up at a share of the wall time, to at most a reserve. It starts full."""

    def __init__(self, share: float, reserve_ns: int) -> None:
        self._share, self._reserve_ns = share, reserve_ns
        self._full_at_ns = 0.0

    def left_ns(self, now_ns: int) -> float:
        return self._reserve_ns - max(self._full_at_ns - now_ns, 0) * self._share

    def spend(self, now_ns: int, cost_ns: int) -> None:
        self._full_at_ns = max(self._full_at_ns, now_ns) + cost_ns / self._share


@dataclass(eq=False)
class _Watched:
    worker: str
    pid: int
    following: Allowance
    start_ticks: int | None = None
    rows: list[bytes] = field(default_factory=list)
    turn_ns: int = 0
    walked_ns: int = 0
    walk_cost_ns: int = 0
    walked_faults: int = 0
    walked_anonymous: int = 0
    highs: dict[str, int] = field(default_factory=dict)
    rising_since_ns: int = 0  # with no long pause
    rose_ns: int = 0

    def wants_walk(self, now_ns: int, stat: procfs.Stat, anonymous: int) -> bool:
        """While the counters stand still, its private size changes only by what other processes do."""
        age_ns = now_ns - self.walked_ns
        if not self.walked_ns or age_ns >= max(_QUIET_GAP * self.walk_cost_ns, SECOND_NS):
            return True
        change = abs(anonymous - self.walked_anonymous)
        if stat.is_forked:  # a copy of one of its parent's pages shows only as a fault
            change = max(change, (stat.faults - self.walked_faults) * procfs.PAGE_BYTES)
        gap_ns = (_FORKED_GAP if stat.is_forked else _CHANGING_GAP) * self.walk_cost_ns
        return change >= max(anonymous / 100, _RISE_BYTES) and age_ns >= gap_ns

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
        self._turn_ns = 0
        self._walking = Allowance(_WALK_SHARE, _WALK_RESERVE_NS)
        self._following = Allowance(_FOLLOW_SHARE, _FOLLOW_RESERVE_NS)

    def add(self, worker: str, pid: int) -> None:
        self._live[worker] = _Watched(worker, pid, Allowance(_FOLLOW_SHARE / 2, _FOLLOW_RESERVE_NS // 2))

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
            self._take_turn(now_ns)
            self._choose_followed(now_ns)
        else:
            for watched in self._followed:
                began_ns = time.thread_time_ns()
                self._read(watched)
                for allowance in (self._following, watched.following):
                    allowance.spend(now_ns, time.thread_time_ns() - began_ns)
        return min(self._turn_ns, now_ns + _FOLLOW_PERIOD_NS) if self._followed else self._turn_ns

    def _take_turn(self, now_ns: int) -> None:
        """New workers come first, since they may not live long. Then those that have waited longest."""
        waiting = sorted(self._live.values(), key=lambda watched: watched.turn_ns)
        new = [watched for watched in waiting if not watched.turn_ns]
        due = [watched for watched in waiting[len(new) :] if now_ns - watched.turn_ns >= _READ_PERIOD_NS]
        # A short allowance goes to those that were walked longest ago, and not to whoever is read just then.
        walked_ns = sorted(watched.walked_ns for watched in waiting)
        first_left_ns = self._walking.left_ns(now_ns)
        for watched in new[:_FIRST_READS_IN_A_TURN] + due[:_READS_IN_A_TURN]:
            left_ns = self._walking.left_ns(now_ns)
            is_next = watched.walked_ns <= walked_ns[len(walked_ns) // 2]
            has_time = left_ns > max(
                first_left_ns - _WALKS_IN_A_TURN_NS, 0 if is_next else _WALK_RESERVE_NS / 4
            )
            watched.turn_ns = now_ns
            self._read(watched, may_walk=has_time)

    def _choose_followed(self, now_ns: int) -> None:
        def is_wanted(watched: _Watched) -> bool:
            """Once an allowance is spent, it waits for enough to follow for some time at a stretch."""
            least_ns = 0 if watched in self._followed else _FOLLOW_RESERVE_NS / 20
            allowances = self._following, watched.following
            return watched.is_growing(now_ns) and all(each.left_ns(now_ns) > least_ns for each in allowances)

        wanted = filter(is_wanted, self._live.values())
        self._followed = sorted(wanted, key=lambda watched: watched not in self._followed)[:_MOST_FOLLOWED]

    def _read(self, watched: _Watched, may_walk: bool = False) -> None:
        try:
            resident, shared = procfs.resident_bytes(watched.pid)
            stat = procfs.stat(watched.pid)
        except OSError:
            return
        if not stat or not resident or watched.start_ticks not in (None, stat.start_ticks):
            self.remove(watched.worker)
            return
        now_ns, anonymous, sizes = core.now_ns(), resident - shared, None
        watched.start_ticks = stat.start_ticks
        watched.note_size("anonymous", anonymous, now_ns)
        # One that is stuck in the kernel may hold the lock that a walk needs, and we would wait with it.
        if may_walk and stat.state != "D" and watched.wants_walk(now_ns, stat, anonymous):
            began_ns = time.thread_time_ns()
            if sizes := read_sizes(watched.pid, resident, anonymous):
                watched.note_size("private", sizes.private, now_ns)
            watched.walked_ns, watched.walk_cost_ns = now_ns, time.thread_time_ns() - began_ns
            watched.walked_faults, watched.walked_anonymous = stat.faults, anonymous
            self._walking.spend(now_ns, watched.walk_cost_ns)
        faulted = stat.faults * procfs.PAGE_BYTES
        watched.rows.append(layout.MEMORY.pack(now_ns, anonymous, faulted, *(sizes or (0, 0, 0))))
