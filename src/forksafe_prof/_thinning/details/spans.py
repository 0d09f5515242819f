"""Pairs the records of spans into events, and finds the records that the kept ones need."""

from struct import Struct

from forksafe_prof._base.errors import FormatError
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.segments import Record
from forksafe_prof._thinning.details.records import DAMAGE, HEADER_SIZE
from forksafe_prof._thinning.details.rules import Event
from forksafe_prof._thinning.details.sharing import Groups

_BEGIN = Struct("<Q12xII")  # id, argument count, the size of the name
_NAME_AT = _BEGIN.size
_END_SIZE = HEADER_SIZE + bodies.U64.size
_TEXT = layout.VALUE_TEXT
_VALUE_SIZES = (1, 1, 1, 9, 9)  # by the other tags


class Spans:
    """An event's place is that of its beginning, and its fact the place of its end."""

    def __init__(self, records: list[Record]) -> None:
        self._records = records
        self._by_name: dict[bytes, list[Event]] = {}
        self._open: dict[int, tuple[int, int, int, list[Event]]] = {}  # by id: start, size, place, its group
        self._links: list[tuple[int, int | None]] = []  # the place of each, and of its span if that is here

    def read(self) -> list[int]:
        """Returns the places of all other records, and of damaged ones, and of ends with no beginning."""
        by_name, opened, others = self._by_name, self._open, []
        begin, end = layout.SPAN_BEGIN, layout.SPAN_END
        unpack_begin, unpack_end = _BEGIN.unpack_from, bodies.U64.unpack_from
        for place, (kind, thread, time_ns, body) in enumerate(self._records):
            try:
                if kind == begin:
                    key, count, name_size = unpack_begin(body)
                    name_end, size = _NAME_AT + name_size, len(body)
                    if (_skip_arguments(body, name_end, count) if count else name_end) > size:
                        raise FormatError("a span runs past its record")
                    name = body[_NAME_AT:name_end]
                    if (group := by_name.get(name)) is None:
                        group = by_name[name] = []
                    opened[key] = time_ns, size + HEADER_SIZE + _END_SIZE, place, group
                elif kind == end:
                    start_ns, size, first, group = opened.pop(unpack_end(body)[0])
                    length_ns = time_ns - start_ns if time_ns > start_ns else 0
                    group.append((length_ns, start_ns, size, first, place))
                elif kind == layout.LINK:
                    self._links.append((place, self._span_of_link(thread, body)))
                else:
                    others.append(place)
            except DAMAGE:
                others.append(place)
        return others

    def _span_of_link(self, thread: int, body: bytes) -> int | None:
        bodies.text_at(body, bodies.LINK.size)
        task, side = bodies.LINK.unpack_from(body)
        if side != layout.GIVER_LEFT_OUT:
            for _, _, place, _ in reversed(self._open.values()):
                _, its_thread, _, its_body = self._records[place]
                if its_thread == thread and bodies.SPAN_BEGIN.unpack_from(its_body)[1] == task:
                    return place
        return None

    def groups(self) -> Groups:
        groups: Groups = {}
        for name, events in self._by_name.items():
            groups.setdefault(("user_annotation", name.decode("utf-8", "replace")), []).extend(events)
        return groups

    def complete(self, earlier: list[Record], keep: bytearray) -> None:
        """`keep` has the beginnings of the chosen spans. This adds the open ones, and the ends and links."""
        for events in self._by_name.values():
            for event in events:
                if keep[event[3]]:
                    keep[event[4]] = True
        for _, _, place, _ in self._open.values():
            keep[place] = True
        if self._links:
            self._complete_links(earlier, keep)

    def _complete_links(self, earlier: list[Record], keep: bytearray) -> None:
        """Keys repeat. So the first giver to go after a kept one leaves a note, which no arrow may pass."""
        given: set[bytes] = set()  # the keys whose latest giver is kept
        link, key_at = layout.LINK, bodies.LINK.size

        def note(side: int, key: bytes) -> None:
            if side == layout.GIVES:
                given.add(key)
            elif side == layout.GIVER_LEFT_OUT:
                given.discard(key)

        for body in [record[3] for record in earlier if record[0] == link and len(record[3]) >= key_at]:
            note(bodies.LINK.unpack_from(body)[1], body[key_at:])
        for place, span in self._links:
            _, thread, time_ns, body = self._records[place]
            (task, side), key = bodies.LINK.unpack_from(body), body[key_at:]
            if side != layout.GIVER_LEFT_OUT and (span is None or keep[span]):
                keep[place] = True
                note(side, key)
            elif side != layout.TAKES and key in given:
                keep[place] = True
                self._records[place] = (
                    link,
                    thread,
                    time_ns,
                    bodies.LINK.pack(task, layout.GIVER_LEFT_OUT) + key,
                )
                note(layout.GIVER_LEFT_OUT, key)


def _skip_arguments(body: bytes, offset: int, count: int) -> int:
    size_at = bodies.U32.unpack_from
    for _ in range(count):
        offset += 4 + size_at(body, offset)[0]
        tag = body[offset]
        offset += 5 + size_at(body, offset + 1)[0] if tag == _TEXT else _VALUE_SIZES[tag]
    return offset
