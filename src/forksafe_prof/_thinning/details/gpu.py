"""Thins writer 2: GPU work and CUDA calls. Work that stays keeps the call that launched it."""

import contextlib
from collections import defaultdict
from heapq import nlargest
from itertools import chain, compress
from operator import add
from struct import Struct

from forksafe_prof._spool import layout
from forksafe_prof._spool.gpu_records import CALL, TRANSFER_KINDS, GpuNames, name_of_transfer
from forksafe_prof._spool.left_out import LeftOut
from forksafe_prof._spool.segments import Record
from forksafe_prof._thinning.details.gpu_sieve import drop_short
from forksafe_prof._thinning.details.records import DAMAGE, HEADER_SIZE, Thinned, needed_fields
from forksafe_prof._thinning.details.rules import FACT, LENGTH, PLACE, START, Event
from forksafe_prof._thinning.details.sharing import Choice, Groups

# Of the layouts in `gpu_records`: start, end, correlation, and what makes the name.
_KERNEL = Struct("<QQ20xI8xQ32x")
_TRANSFER = Struct("<QQ20xI16x8s16x")
_CALL_SIZE = HEADER_SIZE + CALL.size
_WORK_SIZE = HEADER_SIZE + _KERNEL.size + _CALL_SIZE  # with its launch
_ROOM_FOR_AN_UNSETTLED = 512  # which takes about a tenth of that
_MOST_UNSETTLED = 20_000
_LATEST_GRAPHS = 4


def thin(earlier: list[Record], records: list[Record], left_out: LeftOut, room: int) -> Thinned:
    names, records = _read_names(earlier, records)
    activity = _Activity(names, drop_short(records, names, left_out))
    records = activity.records
    keep = activity.keep
    choice = Choice(activity.calls | activity.work, left_out, room, keep)
    work = list(chain.from_iterable(activity.work.values()))
    kept_work = [event for event in work if keep[event[3]]]
    wanted = set(map(FACT, kept_work))
    for event in activity.launches:
        if event[4] in wanted:
            keep[event[3]] = True

    # A launch and its work are saved apart, in either order, and a graph's work may still be coming.
    launched, done = set(map(FACT, activity.launches)), set(map(FACT, work))
    waiting = [event for event in activity.launches if event[4] not in done and not keep[event[3]]]
    waiting += (event for event in kept_work if event[4] not in launched)
    most = min(room // _ROOM_FOR_AN_UNSETTLED + 1, _MOST_UNSETTLED)
    latest = [event for event in activity.latest() if not keep[event[3]]]
    unsettled = set(map(PLACE, nlargest(most, waiting, FACT) + latest))
    for place in unsettled:
        keep[place] = True
    choice.count()
    for place in unsettled:
        keep[place] = False
    return Thinned(list(compress(records, keep)), [records[place] for place in sorted(unsettled)])


def _read_names(earlier: list[Record], records: list[Record]) -> tuple[GpuNames, list[Record]]:
    """Also returns the records less repeated names, which the writer's small table of them can cause."""
    names, defined, name = GpuNames(), set(), layout.GPU_NAME

    def is_new(body: bytes) -> bool:
        if body in defined:
            return False
        with contextlib.suppress(*DAMAGE):
            names.define(body)
            defined.add(body)
        return True

    for body in [record[3] for record in earlier if record[0] == name]:
        is_new(body)
    return names, [record for record in records if record[0] != name or is_new(record[3])]


class _Activity:
    """An event's fact is its correlation id."""

    def __init__(self, names: GpuNames, records: list[Record]) -> None:
        self.records = records
        self.keep = bytearray(len(records))
        self.calls: Groups = defaultdict(list)
        self.work: Groups = defaultdict(list)
        self.launches: list[Event] = []
        self._names = names
        self._read(records)

    def _read(self, records: list[Record]) -> None:
        calls: dict[tuple[int, int, int], list[Event]] = defaultdict(list)
        kernels: dict[int, list[Event]] = defaultdict(list)
        transfers: dict[bytes, list[Event]] = defaultdict(list)
        fields = []
        for place, (kind, _, _, body) in enumerate(records):
            try:
                if kind == layout.GPU_CALL:
                    start_ns, end_ns, key, correlation, callback_id, api = CALL.unpack_from(body)
                    group, size = calls[key, callback_id, api], _CALL_SIZE
                elif kind == layout.GPU_KERNEL:
                    start_ns, end_ns, correlation, key = _KERNEL.unpack_from(body)
                    group, size = kernels[key], _WORK_SIZE
                elif kind == layout.GPU_TRANSFER:
                    start_ns, end_ns, correlation, kinds = _TRANSFER.unpack_from(body)
                    group, size = transfers[kinds], _WORK_SIZE
                elif kind == layout.PROCESS:
                    fields.append(place)
                    continue
                else:
                    self.keep[place] = True
                    continue
                group.append(
                    (end_ns - start_ns if end_ns > start_ns else 0, start_ns, size, place, correlation)
                )
            except DAMAGE:
                self.keep[place] = True
        for place in needed_fields(records, fields):
            self.keep[place] = True
        for about, events in calls.items():
            category, name, is_launch = self._names.of_call(*about)
            self.calls[category, name] += events
            self.launches += events if is_launch else ()
        for key, events in kernels.items():
            self.work[self._names.of_kernel(key)] += events
        for kinds, events in transfers.items():
            self.work[name_of_transfer(*TRANSFER_KINDS.unpack(kinds))] += events

    def latest(self) -> list[Event]:
        """The call that ended last, which may date the end of the recording; and the last graph launches."""
        calls = list(chain.from_iterable(self.calls.values()))
        ends_ns = list(map(add, map(START, calls), map(LENGTH, calls)))
        graphs = (events for (_, name), events in self.calls.items() if name.endswith("GraphLaunch"))
        last = [calls[ends_ns.index(max(ends_ns))]] if calls else []
        return last + nlargest(_LATEST_GRAPHS, chain.from_iterable(graphs), FACT)
