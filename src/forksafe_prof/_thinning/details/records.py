"""What the thinning of every kind of writer needs of records."""

import struct
from operator import itemgetter
from typing import NamedTuple

from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.fields import unpack_fields
from forksafe_prof._spool import layout
from forksafe_prof._spool.segments import Record

HEADER_SIZE = layout.RECORD.size
# What reading a damaged body raises. Such a record stays as it is, so that the export reports it.
DAMAGE = (LookupError, ValueError, struct.error, FormatError)


class Thinned(NamedTuple):
    settled: list[Record]
    unsettled: list[Record]  # what becomes of these depends on records that are still to come


def size_of(records: list[Record]) -> int:
    return HEADER_SIZE * len(records) + sum(map(len, map(itemgetter(3), records)))


def padded(body: bytes) -> bytes:
    return body + bytes(-len(body) % 8)


def needed_fields(records: list[Record], places: list[int]) -> set[int]:
    """Of the process records at these places: the first and the last to set each field, and the damaged.

    The last has its value. The first counts since the export acts on some fields as soon as it has them.
    """
    needed = set()
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for place in places:
        try:
            for name in unpack_fields(records[place][3]):
                first.setdefault(name, place)
                last[name] = place
        except DAMAGE:
            needed.add(place)
    return needed.union(first.values(), last.values())
