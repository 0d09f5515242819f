"""Lets the short-lived threads of one role share rows, in a process that has had many threads.

A thread's marks and its samples must go to the same shared thread, and they have a writer each. So both are
read ahead for when each thread lived. Its records are then replayed as those of a made-up thread.
"""

import contextlib
import struct
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter

from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.lanes import Lanes
from forksafe_prof._base.units import NEVER_NS, SECOND_NS
from forksafe_prof._export.external_ids import records_of
from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.conventions import SHARED_ROW
from forksafe_prof._formats.sink import Sink
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.segments import Record, writer_of
from forksafe_prof._thinning.threads import role_of

MANY_THREADS = 200
_LEAST_IN_A_ROLE = 20
_SHORT_PART = 10  # a short life is under this part of the recording
_REUSE_NS = SECOND_NS  # the kernel does not give an id to another thread sooner than this
_WRITERS = (0, layout.SAMPLE_WRITER)
_MARKS = frozenset((layout.SPAN_BEGIN, layout.INSTANT, layout.COUNTER, layout.LINK, layout.GC))
_MOVED = _MARKS | {layout.STATE}
_OWN, _SAMPLES, _NATIVE = 1, 2, 4
_PURPOSES = {_OWN: "", _SAMPLES: "samples", _NATIVE: "native"}
_start_of = attrgetter("start_ns")


@dataclass(slots=True)
class _Life:
    """Of a thread, from its first record to its last."""

    start_ns: int
    end_ns: int
    role: str = ""
    is_named_by_python: bool = False
    rows: int = 0  # those that it needs, as bits
    unended: int = 0  # spans and states
    shared: int = 0  # the made-up thread that stands for it, if any

    def join(self, later: "_Life") -> None:
        self.end_ns = max(self.end_ns, later.end_ns)
        self.rows |= later.rows
        self.unended += later.unended
        self.name(later.role, later.is_named_by_python)

    def name(self, role: str, is_by_python: bool) -> None:
        if role and (is_by_python or not self.is_named_by_python):
            self.role, self.is_named_by_python = role, is_by_python


class _Lives:
    """Of the threads of one writer."""

    def __init__(self, records: Iterable[Record], apart: set[int]) -> None:
        """Adds to `apart` the ids that must keep their rows."""
        self.by_tid: dict[int, list[_Life]] = {}
        self._roles: dict[str, str] = {}
        self._spans: dict[bytes, _Life] = {}
        self._states: dict[int, _Life] = {}
        for kind, tid, time_ns, body in records:
            if kind in (layout.TOTALS, layout.FORK):
                apart.add(tid)
            else:
                with contextlib.suppress(struct.error, FormatError):  # the timeline reports damage
                    self._take(kind, tid, time_ns, body)

    def _take(self, kind: int, tid: int, time_ns: int, body: bytes) -> None:
        if kind == layout.THREAD:
            name, is_the_kernels, _ = bodies.thread_at(body)
            role = role_of(name)
            life = self._life(tid, time_ns, may_be_new=True)
            life.name(self._roles.setdefault(role, role), not is_the_kernels)
        elif kind == layout.STATE:
            since_ns, *_, flags, _ = bodies.STATE.unpack_from(body)
            self._life(tid, since_ns)
            life = self._life(tid, time_ns)
            self._end(self._states.pop(tid, None), time_ns)
            if not flags & layout.HAS_ENDED:
                life.rows |= _NATIVE if flags & layout.IS_NATIVE else _SAMPLES
                life.unended += 1
                self._states[tid] = life
        elif kind == layout.SAMPLING and bodies.SAMPLING.unpack_from(body)[3]:  # it begins anew
            while self._states:
                self._end(self._states.popitem()[1], time_ns)
        elif kind == layout.SPAN_END:
            self._end(self._spans.pop(body[:8], None), time_ns)
        elif kind in _MARKS:
            life = self._life(tid, time_ns)
            life.rows |= _OWN
            if kind == layout.SPAN_BEGIN:
                life.unended += 1
                self._spans[body[:8]] = life

    def _life(self, tid: int, time_ns: int, may_be_new: bool = False) -> _Life:
        lives = self.by_tid.setdefault(tid, [])
        if not lives or (may_be_new and not lives[-1].unended and time_ns > lives[-1].end_ns + _REUSE_NS):
            lives.append(_Life(time_ns, time_ns))
        life = lives[-1]
        life.start_ns, life.end_ns = min(life.start_ns, time_ns), max(life.end_ns, time_ns)
        return life

    @staticmethod
    def _end(life: _Life | None, time_ns: int) -> None:
        if life:
            life.unended -= 1
            life.end_ns = max(life.end_ns, time_ns)


def _joined(lives: list[_Life]) -> list[_Life]:
    """Of one tid, in both writers."""
    found: list[_Life] = []
    for life in sorted(lives, key=_start_of):
        if found and (found[-1].unended or life.start_ns <= found[-1].end_ns + _REUSE_NS):
            found[-1].join(life)
        else:
            found.append(life)
    return found


class SharedRows:
    def __init__(self, segments: list[str], tracks: Tracks) -> None:
        """The threads that `tracks` already knows keep their rows."""
        self._tracks = tracks
        self._lives: dict[int, list[_Life]] = {}
        self._counts: Counter[tuple[int, str]] = Counter()  # of the threads on each shared row
        # Calls, operators and GPU records do not say when a thread began, so they could not follow it.
        if any(writer_of(path) not in _WRITERS for path in segments):
            return
        apart = tracks.known_threads()
        for writer in _WRITERS:
            for tid, lives in _Lives(records_of(segments, writer), apart).by_tid.items():
                self._lives[tid] = _joined(self._lives[tid] + lives) if tid in self._lives else lives
        every = [life for lives in self._lives.values() for life in lives]
        first_ns = min(map(_start_of, every), default=NEVER_NS)
        short_ns = (max((life.end_ns for life in every), default=0) - first_ns) // _SHORT_PART
        by_role: defaultdict[str, list[_Life]] = defaultdict(list)
        for tid in self._lives.keys() - apart:
            for life in self._lives[tid]:
                if life.rows and not life.unended and life.end_ns - life.start_ns <= short_ns:
                    by_role[life.role or "thread *"].append(life)
        for role, lives in sorted(by_role.items(), key=lambda item: item[0]):
            if len(lives) >= _LEAST_IN_A_ROLE:
                self._share(role, lives)

    def _share(self, role: str, lives: list[_Life]) -> None:
        lanes, threads = Lanes(), defaultdict[int, int](self._tracks.made_up_id)
        for life in sorted(lives, key=_start_of):
            lane = lanes.take(life.start_ns, life.end_ns + 1)  # it has a record at `end_ns`
            life.shared = threads[lane]
            self._tracks.thread_names.setdefault(life.shared, f"{role} #{lane + 1}")
            for row, purpose in _PURPOSES.items():
                self._counts[life.shared, purpose] += life.rows & row != 0

    def thread_for(self, kind: int, tid: int, time_ns: int) -> int:
        """Whose the record is in the trace."""
        if kind not in _MOVED or not (lives := self._lives.get(tid)):
            return tid
        return lives[bisect_right(lives, time_ns, key=_start_of) - 1].shared or tid

    def write_counts(self, sink: Sink, time_ns: int) -> None:
        write_counts(sink, self._tracks, self._counts, time_ns)


def write_counts(sink: Sink, tracks: Tracks, counts: Mapping[tuple[int, str], int], time_ns: int) -> None:
    """`counts` has how many threads share each row, by its thread and purpose."""
    for (thread, purpose), count in counts.items():
        if track := tracks.existing(thread, purpose):
            sink.event(track, time_ns, {"ph": "M", "name": SHARED_ROW, "args": {"threads": count}})
