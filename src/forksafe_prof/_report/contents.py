"""What the events of one pid hold, before they are made into threads."""

from dataclasses import dataclass, field

from forksafe_prof._base.errors import FormatError
from forksafe_prof._report import model
from forksafe_prof._report.model import Process
from forksafe_prof._report.rows import Row, Rows
from forksafe_prof._report.spans import Spans

Id = int | str
MOST_TRACKS = 2_000_000  # once they are folded. A process counts as one.
_CROWD = 10_000  # a process with more names and tracks than this has its threads folded
_MANY_TRACKS = 200_000
_CROWD_AMONG_MANY = 100

# What a track can hold, besides the slices of each source of stacks.
UNPLACED = "unplaced"  # states as `StatePlacer.place` takes them
STATES, NATIVE_STATES = "states", "native states"  # as `Thread.states`
TOTALS, NATIVE_TOTALS = "totals", "native totals"  # as `Totals.rows`
_NATIVE = (NATIVE_STATES, NATIVE_TOTALS)
NAME = "name"  # only in a crowd
_SOURCES = (model.CALLS, model.SAMPLES, model.OPERATORS)
_UNTIMED_NS = -(2**80)


@dataclass(eq=False, slots=True)
class PidContents:
    process: Process
    start_ns: int | None = None
    end_ns: int = 0
    name: str = ""
    label: str = ""
    step_tid: Id | None = None
    has_frames: bool = False  # whether any of its samples came without a table of stacks
    spans: Spans | None = None
    thread_names: dict[Id, str] = field(default_factory=dict)
    tracks: dict[tuple[str, Id], Rows] = field(default_factory=dict)  # by kind and tid
    # With too many tracks to keep apart, the names and rows of all are here instead, until they are folded.
    # Each row is the tid as text, a start, an end, the kind, and the row itself.
    crowd: Rows | None = None
    kinds_in_crowd: frozenset[str] = frozenset()
    lanes: dict[Id, tuple[str, int]] = field(default_factory=dict)  # by tid: `Thread.name` and `count`
    shared_rows: dict[Id, int] = field(default_factory=dict)  # how many threads the export put on each
    gpu_work: dict[str, Rows] = field(default_factory=dict)  # by device
    # Kineto's device rows do not say whose work they hold. A few correlation ids are enough to tell.
    launched: set[int] = field(default_factory=set)
    executed: set[int] = field(default_factory=set)

    @property
    def has_stacks(self) -> bool:
        return self.crowd is not None or any(kind not in _NATIVE for kind, _ in self.tracks)

    def cover(self, start_ns: int, end_ns: int) -> None:
        if self.start_ns is None:
            self.start_ns, self.end_ns = start_ns, end_ns
        if start_ns < self.start_ns:
            self.start_ns = start_ns
        if end_ns > self.end_ns:
            self.end_ns = end_ns

    def tids(self, *kinds: str) -> list[Id]:
        return list(dict.fromkeys(tid for kind, tid in self.tracks if kind in kinds))

    def become_crowded(self) -> None:
        self.crowd = Rows(self.process.store)
        for tid, name in self.thread_names.items():
            self.add_to_crowd(NAME, tid, (name,))
        for (kind, tid), rows in self.tracks.items():
            for row in rows:
                self.add_to_crowd(kind, tid, row)
        self.thread_names, self.tracks = {}, {}

    def add_to_crowd(self, kind: str, tid: Id, row: Row, size: int = 1) -> None:
        assert self.crowd is not None
        if kind == NAME:
            start = end = _UNTIMED_NS - 1  # so that it sorts before the track's rows
        elif kind in (TOTALS, NATIVE_TOTALS):
            start = end = _UNTIMED_NS
        else:
            start, end = row[0], -row[1] if kind in _SOURCES else row[1]
        self.kinds_in_crowd |= {kind}
        self.crowd.add((str(tid), start, end, kind, row), size + 1)


class Tracks:
    """Files rows and names under their tracks, of which there can be only so many."""

    def __init__(self) -> None:
        self._count = 0

    def count(self) -> None:
        self._count += 1
        if self._count > MOST_TRACKS:
            raise FormatError(
                f"it has over {MOST_TRACKS:,} processes and rows of threads, even once those that come "
                "and go are folded. Capture fewer, with --role or --pid, or for less time"
            )

    def add(self, seen: PidContents, kind: str, tid: Id, row: Row, size: int = 1) -> None:
        if (rows := seen.tracks.get((kind, tid))) is not None:
            rows.add(row, size)
        elif self._is_crowded(seen):
            seen.add_to_crowd(kind, tid, row, size)
        else:
            self.count()
            if kind == NAME:
                seen.thread_names[tid] = row[0]
            else:
                seen.tracks[kind, tid] = rows = Rows(seen.process.store)
                rows.add(row, size)

    def _is_crowded(self, seen: PidContents) -> bool:
        tracks = len(seen.tracks) + len(seen.thread_names)
        if tracks >= (_CROWD if self._count < _MANY_TRACKS else _CROWD_AMONG_MANY):
            self._count -= tracks
            seen.become_crowded()
        return seen.crowd is not None


def id_of(value: object) -> Id:
    text = str(value)
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 20 else text
