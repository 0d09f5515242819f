"""Thins writer 1: torch's operators, which come as blocks of rows with a table of texts."""

import json
from collections import defaultdict
from functools import lru_cache
from itertools import compress
from operator import itemgetter, lt

from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.fields import pack_fields, unpack_fields
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.left_out import LeftOut
from forksafe_prof._spool.segments import Record
from forksafe_prof._thinning.details.records import DAMAGE, Thinned, needed_fields, padded
from forksafe_prof._thinning.details.sharing import Choice, Groups

_Row = tuple[int, int, int, int, int, int]  # as `layout.OPERATOR`
_Texts = dict[int, str]

_ROWS_PER_RECORD = 500  # each has two texts of up to 16 KB, and a record may have 16 MB


def thin(earlier: list[Record], records: list[Record], left_out: LeftOut, room: int) -> Thinned:
    groups: Groups = defaultdict(list)
    rows: list[_Row] = []
    tables: list[_Texts] = []  # for each row
    fields, others = [], set()
    for place, (kind, _, _, body) in enumerate(records):
        if kind == layout.PROCESS:
            fields.append(place)
        elif kind == layout.OPERATORS and (block := _read(body)):
            _add_events(groups, *block, len(rows))
            rows += block[0]
            tables += [block[1]] * len(block[0])
        else:
            others.add(place)
    keep = bytearray(len(rows))
    Choice(groups, left_out, room, keep).count()
    kept = _blocks(list(compress(rows, keep)), list(compress(tables, keep)))
    rest = [records[place] for place in sorted(others | needed_fields(records, fields))]
    return Thinned([(layout.OPERATORS, 0, records[-1][2], body) for body in kept] + rest, [])


def _read(body: bytes) -> tuple[list[_Row], _Texts] | None:
    """None if the export could not read all of it."""
    try:
        end = 8 + bodies.U64.unpack_from(body)[0] * layout.OPERATOR.size
        texts = {int(key): text for key, text in unpack_fields(body[end:]).items()}
        rows = list(layout.OPERATOR.iter_unpack(body[8:end]))
        for shapes in set(map(itemgetter(3), rows)) - {0}:
            _check_shapes(texts[shapes])
        if any(map(lt, map(itemgetter(1), rows), map(itemgetter(0), rows))):
            raise FormatError("an operator ends before it starts")
    except DAMAGE:
        return None
    return (rows, texts) if texts.keys() >= set(map(itemgetter(2), rows)) else None


@lru_cache(maxsize=1024)
def _check_shapes(text: str) -> None:
    json.loads(text)


def _add_events(groups: Groups, rows: list[_Row], texts: _Texts, first_place: int) -> None:
    keys = set(map(itemgetter(2), rows))
    operators = {key: groups["cpu_op", texts[key]] for key in keys}
    size, is_annotation = layout.OPERATOR.size, layout.IS_ANNOTATION
    for place, (start_ns, end_ns, name, _, _, flags) in enumerate(rows, first_place):
        group = groups["user_annotation", texts[name]] if flags & is_annotation else operators[name]
        group.append((end_ns - start_ns, start_ns, size, place, place))


def _blocks(rows: list[_Row], tables: list[_Texts]) -> list[bytes]:
    blocks: list[bytes] = []
    packed: list[bytes] = []
    keys: dict[str, int] = {}
    for index, ((start_ns, end_ns, name, shapes, thread, flags), texts) in enumerate(
        zip(rows, tables, strict=True), 1
    ):
        name = keys.setdefault(texts[name], len(keys) + 1)
        shapes = shapes and keys.setdefault(texts[shapes], len(keys) + 1)
        packed.append(layout.OPERATOR.pack(start_ns, end_ns, name, shapes, thread, flags))
        if len(packed) == _ROWS_PER_RECORD or index == len(rows):
            table = pack_fields({str(key): text for text, key in keys.items()})
            blocks.append(padded(bodies.U64.pack(len(packed)) + b"".join(packed) + table))
            packed, keys = [], {}
    return blocks
