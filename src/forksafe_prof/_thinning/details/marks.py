"""Thins writer 0: spans, steps, instants, counters, collections and forks, and the names that they need."""

import math
from collections import defaultdict
from itertools import compress
from operator import itemgetter

from forksafe_prof._base.fields import pack_fields
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.left_out import STEPS, LeftOut
from forksafe_prof._spool.segments import Record
from forksafe_prof._thinning.details.records import DAMAGE, HEADER_SIZE, Thinned, needed_fields, padded
from forksafe_prof._thinning.details.rules import COUNTERS, INSTANTS
from forksafe_prof._thinning.details.sharing import Choice, Groups
from forksafe_prof._thinning.details.spans import Spans
from forksafe_prof._thinning.details.steps import Steps

_NO_FIELDS = padded(pack_fields({}))
_LEAST_IDLE_NAMES = 32
_ROOM_FOR_AN_IDLE_NAME = 512  # which takes about a tenth of that


def thin(earlier: list[Record], records: list[Record], left_out: LeftOut, room: int) -> Thinned:
    if not records:
        return Thinned([], [])
    marks = _Marks(list(records))
    records, keep = marks.records, marks.keep
    choice = Choice(marks.groups(), left_out, room, keep)
    choice.count()
    marks.spans.complete(earlier, keep)
    unsettled = marks.steps.complete(keep)
    for place in needed_fields(records, marks.fields):
        keep[place] = True
    marks.keep_thread_names(max(room // _ROOM_FOR_AN_IDLE_NAME, _LEAST_IDLE_NAMES))
    # The export dates a recording by its first record and its latest.
    first = [] if earlier else [(layout.PROCESS, 0, records[0][2], _NO_FIELDS)]
    latest = (layout.PROCESS, 0, max(map(itemgetter(2), records)), _NO_FIELDS)
    return Thinned([*first, *compress(records, keep), latest], unsettled)


class _Marks:
    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.keep = bytearray(len(records))
        self.spans, self.steps = Spans(records), Steps(records)
        self.fields: list[int] = []
        self._groups: Groups = defaultdict(list)
        self._thread_names: dict[int, int] = {}  # the place of each thread's latest
        readers = {
            layout.PROCESS: lambda place, time_ns, body: self.fields.append(place),
            layout.THREAD: self._on_thread,
            layout.STEP: self.steps.on_step,
            layout.INSTANT: self._on_instant,
            layout.COUNTER: self._on_counter,
            layout.GC: self._on_gc,
            layout.FORK: self._on_fork,
        }
        for place in self.spans.read():
            kind, _, time_ns, body = records[place]
            try:
                readers[kind](place, time_ns, body)
            except DAMAGE:
                self.keep[place] = True

    def groups(self) -> Groups:
        groups = self._groups | self.spans.groups()
        # A span may have the name under which steps are counted. It stays, since it has no number.
        for event in groups.get(STEPS, ()):
            self.keep[event[3]] = True
        groups[STEPS] = self.steps.events
        return groups

    def _on_thread(self, place: int, time_ns: int, body: bytes) -> None:
        bodies.text_at(body, 0)
        self._thread_names[self.records[place][1]] = place

    def _on_instant(self, place: int, time_ns: int, body: bytes) -> None:
        name = bodies.text_at(body, 8)[0]
        self._groups[INSTANTS, name].append((0, time_ns, HEADER_SIZE + len(body), place, 0))

    def _on_counter(self, place: int, time_ns: int, body: bytes) -> None:
        name, offset = bodies.text_at(body, 0)
        value = bodies.value_at(body, offset)[0]
        is_plotted = type(value) is int or (type(value) is float and math.isfinite(value))
        group = (COUNTERS, name) if is_plotted else (INSTANTS, f"{name} = {value}")
        self._groups[group].append((0, time_ns, HEADER_SIZE + len(body), place, value))

    def _on_gc(self, place: int, time_ns: int, body: bytes) -> None:
        began_ns, generation, _ = bodies.GC.unpack_from(body)
        event = (max(time_ns - began_ns, 0), began_ns, HEADER_SIZE + len(body), place, 0)
        self._groups["gc", f"gc generation {generation}"].append(event)

    def _on_fork(self, place: int, time_ns: int, body: bytes) -> None:
        began_ns, overran = layout.FORK_BODY.unpack_from(body)
        if overran:  # the summary says how many did
            self.keep[place] = True
        else:
            event = (max(time_ns - began_ns, 0), began_ns, HEADER_SIZE + len(body), place, 0)
            self._groups["fork", "fork"].append(event)

    def keep_thread_names(self, most_idle: int) -> None:
        """A thread is named only once. Of those with no event left, the oldest and newest may yet write."""
        active = set(map(itemgetter(1), compress(self.records, self.keep)))
        idle = sorted(place for thread, place in self._thread_names.items() if thread not in active)
        for place in self._thread_names.values():
            self.keep[place] = True
        for place in idle[most_idle // 2 : -most_idle // 2]:
            self.keep[place] = False
