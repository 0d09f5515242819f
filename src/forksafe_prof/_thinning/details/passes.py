"""Thins one writer: first its new records alone, and all of them only if they then take too much."""

import contextlib
from collections.abc import Callable, Iterable
from operator import itemgetter

from forksafe_prof._spool import layout
from forksafe_prof._spool.left_out import LeftOut, unpack
from forksafe_prof._spool.segments import Record
from forksafe_prof._thinning.details import calls, gpu, marks, operators
from forksafe_prof._thinning.details.records import DAMAGE, Thinned, padded, size_of
from forksafe_prof._thinning.details.sharing import MOST_SHARES

# (the settled records before, those to thin, what is left out so far, bytes for their events)
_Pass = Callable[[list[Record], list[Record], LeftOut, int], Thinned]

_PASSES: dict[int, _Pass] = {
    0: marks.thin,
    layout.OPERATOR_WRITER: operators.thin,
    layout.GPU_WRITER: gpu.thin,
}


def is_thinnable(writer: int) -> bool:
    """The tables of open calls change in place. The sampler's records are not details."""
    return writer in _PASSES or (writer > layout.FIRST_CALL_WRITER and writer % 2 == 1)


def thin(writer: int, records: Iterable[Record], most_bytes: int) -> list[Record]:
    """`records` are what this returned last time, and then later ones. The result replaces them.

    It exceeds `most_bytes` only by what cannot be left out: names, open spans and damaged records.
    """
    records = list(records)
    earlier, left_out, later = _split(records)
    if not records or (not left_out.entries and size_of(records) <= most_bytes):
        return records
    thin_once = _PASSES.get(writer, calls.thin)
    time_ns = records[-1][2]
    # The slack lets many rounds go by before the settled records are read again.
    target = room = most_bytes * 3 // 4
    limit, least_room = most_bytes, most_bytes // 8
    while True:
        settled, unsettled = thin_once(earlier, later, left_out, room)
        left_out.fold(MOST_SHARES, most_bytes // 4)
        settled = earlier + settled
        counts = [(layout.LEFT_OUT, 0, time_ns, padded(left_out.pack()))] if left_out.entries else []
        result = settled + counts + unsettled
        size = size_of(result)
        if size <= limit or room <= least_room:
            return result
        if not earlier:  # the excess is what the events need beside them, such as names
            room = max(room - (size - target), least_room)
        earlier, later, limit = [], settled + unsettled, most_bytes * 7 // 8


def _split(records: list[Record]) -> tuple[list[Record], LeftOut, list[Record]]:
    kinds, place = bytes(map(itemgetter(0), records)), -1
    while (place := kinds.find(layout.LEFT_OUT, place + 1)) >= 0:
        with contextlib.suppress(*DAMAGE):
            return records[:place], unpack(records[place][3]), records[place + 1 :]
    return [], LeftOut(), records
