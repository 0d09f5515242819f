"""Writes Perfetto's protobuf format, with texts interned and packets compressed.

A slice there is a begin and an end. Perfetto sorts these by time, keeps the file's order among equal times,
and lets an end close whichever slice is innermost. So slices are written as pairs, by start and then longest
first: at any one time, the ends then come before the begins and a parent before its child. Calls have no
equal times, and skip the sorting.
"""

import math
import zlib
from collections.abc import Callable
from itertools import count
from struct import Struct

from forksafe_prof._formats import call_rows
from forksafe_prof._formats.chrome.writer import as_json, as_utf8
from forksafe_prof._formats.conventions import PYTHON_SAMPLE
from forksafe_prof._formats.perfetto import schema
from forksafe_prof._formats.perfetto.schema import (
    Annotation,
    Descriptor,
    Legacy,
    Packet,
    Task,
    TrackEvent,
    Type,
)
from forksafe_prof._formats.sink import Args, CallRows, EndedFrames, Event, Functions, Track
from forksafe_prof._formats.sorting import SortBuffer, SortedItems
from forksafe_prof._native import core
from forksafe_prof._native.core import encode_field as field
from forksafe_prof._native.core import event_packet

_BLOCK_BYTES = 200_000
_TABLE_BYTES = 8_000_000
_LONGEST_VALUE = 2000  # that is interned; tables of stacks and totals never repeat, and would use up the room
_ENTRY_BYTES = 150  # the memory that an interned text takes, besides its characters
_ITEM_BYTES = 48  # likewise for a queued event
_MOST_FRAMES = 8192  # functions whose encoding is kept
_CLEARS_INTERNED = 1
_BOOT_CLOCK, _WALL_CLOCK = 6, 1

_KEY = Struct(">QQQ")  # the time, the order among events at that time, and that of arrival
_HALF = 2**63
# At one time, slices come first, the longest first; then points, such as an arrow's end; and last the ends
# of slices of no length. So an arrow finds even such a slice open.
_POINT, _EMPTY_SLICE_END = 2**64 - 2, 2**64 - 1


class _Texts(dict[str, bytes]):
    """The field for each text. Past a limit texts go in full, so that unique ones cannot fill memory."""

    def __init__(
        self, kind: schema.Interned, put: Callable[[bytes], None], longest: float = math.inf
    ) -> None:
        self._kind = kind
        self._longest = longest
        self._put = put
        self._room = _TABLE_BYTES

    def __missing__(self, text: str) -> bytes:
        data = as_utf8(text)
        if len(data) + _ENTRY_BYTES > self._room or len(data) > self._longest:
            return field(self._kind.in_full, data)
        self._room -= len(data) + _ENTRY_BYTES
        id = len(self) + 1
        entry = field(self._kind.table, field(schema.ENTRY_ID, id) + field(schema.ENTRY_TEXT, data))
        self._put(_packet(field(Packet.INTERNED, entry)))
        reference = self[text] = field(self._kind.by_id, id)
        return reference


def _packet(content: bytes) -> bytes:
    return field(schema.PACKET, schema.ON_SEQUENCE + content)


class PftraceWriter:
    def __init__(
        self, write: Callable[[bytes], object], header: Args, zero_ns: int, buffer: SortBuffer
    ) -> None:
        self._write = write
        self._zero_ns = zero_ns
        self._queued: SortedItems[bytes] = SortedItems(buffer)
        self._block = bytearray()
        self._arrivals = count()
        self._arrow_ids = count(1)
        self._uuids: dict[tuple[int, int | str | None], int] = {}  # by pid, and tid, counter's name or None
        self._threads: dict[Track, bytes] = {}
        self._frames: dict[tuple[str, str, int], bytes] = {}
        self._categories = _Texts(schema.CATEGORIES, self._put)
        self._names = _Texts(schema.NAMES, self._put)
        self._keys = _Texts(schema.KEYS, self._put)
        self._values = _Texts(schema.VALUES, self._put, _LONGEST_VALUE)
        self._calls = call_rows.CallEncoder(self._call_details, core.calls_as_packets, zero_ns)
        write(schema.OPENING)
        self._put(_packet(field(Packet.FLAGS, _CLEARS_INTERNED)))
        if isinstance(wall_ns := header.get("baseTimeNanoseconds"), int):
            clocks = (field(1, id) + field(2, ns) for id, ns in ((_BOOT_CLOCK, 0), (_WALL_CLOCK, wall_ns)))
            self._put(_packet(field(Packet.CLOCK_SNAPSHOT, b"".join(field(1, clock) for clock in clocks))))
        self._put_top(header)

    def close(self, footer: Args) -> None:
        block, key_size = self._block, _KEY.size
        for item in self._queued:
            block += item[key_size:]
            if len(block) >= _BLOCK_BYTES:
                self._flush()
        self._put_top(footer)
        self._flush()
        self._write(schema.CLOSING)

    def slice(
        self, track: Track, category: str, name: str, start_ns: int, end_ns: int, args: Args | None = None
    ) -> None:
        self._slice(self._thread(track), self._details(category, name, args), start_ns, end_ns)

    def _slice(self, thread: bytes, details: bytes, start_ns: int, end_ns: int) -> None:
        start_ns, end_ns = start_ns - self._zero_ns, end_ns - self._zero_ns
        packets = event_packet(start_ns, Type.BEGIN, thread, details)
        if end_ns > start_ns:
            packets += event_packet(end_ns, Type.END, thread, b"")
        else:
            self._queue(start_ns, _EMPTY_SLICE_END, event_packet(start_ns, Type.END, thread, b""))
        self._queue(start_ns, _HALF - 1 - end_ns, packets)

    def calls(self, track: Track, functions: Functions, rows: CallRows) -> None:
        for plain in call_rows.plain_rows(self, track, functions, rows):
            for block in self._calls.blocks(self._thread(track), functions, plain):
                self._put(block)

    def frames(self, ended: list[EndedFrames], brief_ns: int) -> None:
        for track, functions, starts, (end_ns, cpu_end_us) in ended:
            thread, last_start, clock = self._thread(track), None, b""
            for function, start in zip(functions, starts, strict=True):
                if start is not last_start:  # most began with their caller
                    last_start = start
                    clock = self._annotation("cpu_start_us", start[1])
                    clock += self._annotation("cpu_us", cpu_end_us - start[1])
                if not (details := self._frames.get(function)):
                    details = self._frame_details(function)
                self._slice(thread, details + clock, start[0], end_ns)

    def instant(self, track: Track, name: str, time_ns: int) -> None:
        self._point(time_ns, Type.INSTANT, self._thread(track), self._details("cpu_instant_event", name))

    def counter(self, pid: int, name: str, time_ns: int, value: float) -> None:
        if (pid, name) not in self._uuids:
            parent = field(
                Descriptor.PARENT, self._uuids.get((pid, None)) or self._describe_process(pid, b"")
            )
            label = field(Descriptor.NAME, as_utf8(name))
            self._describe((pid, name), parent + label + field(Descriptor.COUNTER, b""))
        is_whole = isinstance(value, int) and -_HALF <= value < _HALF
        number = field(TrackEvent.INTEGER, value) if is_whole else field(TrackEvent.REAL, float(value))
        self._point(time_ns, Type.COUNTER, field(TrackEvent.TRACK, self._uuids[pid, name]), number)

    def arrow(self, name: str, source: Track, source_ns: int, target: Track, target_ns: int) -> None:
        # As legacy events: Perfetto's own flow ids go on the slices, which are already encoded by now.
        common = {"id": next(self._arrow_ids), "cat": name, "name": name}
        self.event(source, source_ns, common | {"ph": "s"})
        self.event(target, target_ns, common | {"ph": "f", "bp": "e"})

    def event(self, track: Track, time_ns: int, fields: Event) -> None:
        legacy = field(Legacy.PHASE, ord(fields["ph"][:1] or " "))
        if "id" in fields:
            legacy += field(Legacy.ID, fields["id"])
        if fields.get("bp") == "e":
            legacy += field(Legacy.BINDS_TO_ENCLOSING, 1)
        if fields.get("s") in schema.SCOPES:
            legacy += field(Legacy.SCOPE, schema.SCOPES.index(fields["s"]) + 1)
        details = self._details(fields.get("cat", ""), fields["name"], fields.get("args"))
        details += field(TrackEvent.LEGACY, legacy)
        if fields["ph"] == "M":  # slices of any time may refer to it
            self._put(event_packet(time_ns - self._zero_ns, Type.LEGACY, self._thread(track), details))
        else:
            self._point(time_ns, Type.LEGACY, self._thread(track), details)

    def name_process(self, pid: int, name: str) -> None:
        self._describe_process(pid, field(Task.PROCESS_NAME, as_utf8(name)))

    def name_track(self, track: Track, name: str) -> None:
        self._describe_thread(track, field(Task.THREAD_NAME, as_utf8(name)))

    def _details(self, category: str, name: str, args: Args | None = None) -> bytes:
        details = self._categories[category] + self._names[name] if category else self._names[name]
        if args:
            for key, value in args.items():
                details += field(TrackEvent.ANNOTATION, self._keys[key] + self._value(value))
        return details

    def _annotation(self, key: str, number: int) -> bytes:
        return field(TrackEvent.ANNOTATION, self._keys[key] + field(Annotation.INTEGER, number))

    def _frame_details(self, function: tuple[str, str, int]) -> bytes:
        if len(self._frames) >= _MOST_FRAMES:
            self._frames.clear()
        name, file, line = function
        return self._frames.setdefault(
            function, self._details(PYTHON_SAMPLE, name, {"file": file, "line": line})
        )

    def _call_details(self, name: str, args: Args) -> bytes:
        return self._details(call_rows.CATEGORY, name, args)

    def _value(self, value: object) -> bytes:
        if isinstance(value, str):
            return self._values[value]
        if isinstance(value, int) and -_HALF <= value < _HALF:
            return field(Annotation.BOOL if isinstance(value, bool) else Annotation.INTEGER, value)
        if isinstance(value, int) and 0 < value < 2 * _HALF:
            return field(Annotation.UNSIGNED, value)
        if isinstance(value, float):
            return field(Annotation.REAL, value) if math.isfinite(value) else self._values[str(value)]
        if isinstance(value, list | tuple) and value:
            return b"".join([field(Annotation.ITEM, self._value(item)) for item in value])
        if isinstance(value, dict) and value:
            entries = (self._keys[key] + self._value(item) for key, item in value.items())
            return b"".join([field(Annotation.ENTRY, entry) for entry in entries])
        # Only what is empty or huge goes as JSON: Perfetto 52 crashes on a null in it.
        return b"" if value is None else field(Annotation.JSON, as_json(value).encode())

    def _thread(self, track: Track) -> bytes:
        return self._threads.get(track) or self._describe_thread(track, b"")

    def _describe_thread(self, track: Track, name: bytes) -> bytes:
        ids = field(Task.PID, track[0]) + field(Task.TID, track[1])
        uuid = self._describe(track, field(Descriptor.THREAD, ids + name))
        reference = self._threads[track] = field(TrackEvent.TRACK, uuid)
        return reference

    def _describe_process(self, pid: int, name: bytes) -> int:
        return self._describe((pid, None), field(Descriptor.PROCESS, field(Task.PID, pid) + name))

    def _describe(self, key: tuple[int, int | str | None], content: bytes) -> int:
        uuid = self._uuids.setdefault(key, len(self._uuids) + 1)
        self._put(_packet(field(Packet.TRACK, field(Descriptor.UUID, uuid) + content)))
        return uuid

    def _put_top(self, keys: Args) -> None:
        for key, value in keys.items():
            self._put(
                schema.metadata_packet(as_utf8(key), field(schema.Metadata.JSON, as_utf8(as_json(value))))
            )

    def _point(self, time_ns: int, type: int, track: bytes, details: bytes) -> None:
        time_ns -= self._zero_ns
        self._queue(time_ns, _POINT, event_packet(time_ns, type, track, details))

    def _queue(self, time_ns: int, order: int, packets: bytes) -> None:
        item = _KEY.pack(_HALF + time_ns, order, next(self._arrivals)) + packets
        self._queued.add(item, len(item) + _ITEM_BYTES)

    def _put(self, packets: bytes) -> None:
        """Writes at once, ahead of the queued events, so that a text or a track is defined before its use."""
        self._block += packets
        if len(self._block) >= _BLOCK_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._block:
            self._write(field(schema.PACKET, field(Packet.COMPRESSED, zlib.compress(self._block, 1))))
            self._block.clear()
