"""Thins a writer of exact calls, as if --min-call had been higher: so a call that stays keeps its callers."""

import contextlib
from array import array

from forksafe_prof._native import core
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.left_out import LeftOut
from forksafe_prof._spool.segments import Record
from forksafe_prof._thinning.details.records import DAMAGE, Thinned, size_of
from forksafe_prof._thinning.details.rules import LEVELS_TO_DOUBLE, least_length_ns

_CATEGORY = "python_function"
_ROW_SIZE = 24
_MOST_ROWS_JOINED = 1024 * _ROW_SIZE
_MOST_IDS = 2**22
_LEVEL_STEP = LEVELS_TO_DOUBLE // 4
_FIRST_LEVEL, _TOP_LEVEL = 6 * LEVELS_TO_DOUBLE, 63 * LEVELS_TO_DOUBLE
_SUMS = 5  # for each function, as `core.drop_short_calls` has them


def thin(earlier: list[Record], records: list[Record], left_out: LeftOut, room: int) -> Thinned:
    names = _function_names(earlier + records)
    sums = array("Q", bytes(8 * _SUMS * (max(names, default=0) + 1)))
    records, unsettled = _without_last_row(records)
    level = max((entry.level for entry in left_out.entries.values()), default=0)
    while True:
        records = _drop_short(records, least_length_ns(level), sums)
        if level >= _TOP_LEVEL or size_of([record for record in records if _is_rows(record)]) <= room:
            break
        level = max(level + _LEVEL_STEP, _FIRST_LEVEL)
    for function, events in enumerate(sums[::_SUMS]):
        if events:
            name = _CATEGORY, names.get(function, bodies.LOST_FUNCTION)
            left_out.count(name, *sums[_SUMS * function : _SUMS * (function + 1)])
    for entry in left_out.entries.values():
        entry.level = level
    return Thinned(records, unsettled)


def _function_names(records: list[Record]) -> dict[int, str]:
    names = {}
    for kind, _, _, body in records:
        if kind == layout.FUNCTION:
            with contextlib.suppress(*DAMAGE):
                if (function := bodies.U32.unpack_from(body)[0]) < _MOST_IDS:
                    names[function] = bodies.text_at(body, bodies.FRAME.size)[0]
    return names


def _is_rows(record: Record) -> bool:
    return record[0] == layout.CALLS and len(record[3]) > 0 and len(record[3]) % _ROW_SIZE == 0


def _without_last_row(records: list[Record]) -> tuple[list[Record], list[Record]]:
    """The export needs the writer's last row, to tell whether an open call has in fact returned."""
    for place in reversed(range(len(records))):
        if _is_rows(records[place]):
            kind, thread, time_ns, body = records[place]
            rest = [(kind, thread, time_ns, body[:-_ROW_SIZE])] if len(body) > _ROW_SIZE else []
            last = (kind, thread, time_ns, body[-_ROW_SIZE:])
            return records[:place] + rest + records[place + 1 :], [last]
    return records, []


def _drop_short(records: list[Record], least_ns: int, sums: "array[int]") -> list[Record]:
    """Neighbours of one thread are joined, or the headers would come to outweigh the rows."""
    kept: list[Record] = []
    for record in records:
        if not _is_rows(record):
            kept.append(record)
        elif rows := core.drop_short_calls(record[3], least_ns, sums):
            kind, thread, time_ns, _ = record
            if kept and _is_rows(kept[-1]) and kept[-1][1] == thread and len(kept[-1][3]) < _MOST_ROWS_JOINED:
                rows = kept.pop()[3] + rows
            kept.append((kind, thread, time_ns, rows))
    return kept
