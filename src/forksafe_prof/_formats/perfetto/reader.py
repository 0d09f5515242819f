"""Streams a .pftrace of ours as the Chrome events that its JSON would hold."""

import json
import re
import zlib
from collections.abc import Container, Iterator
from itertools import chain
from typing import Any

from forksafe_prof._base.errors import FormatError
from forksafe_prof._formats.conventions import LARGEST_SUMMARY, LARGEST_VALUE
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
from forksafe_prof._formats.sink import Event
from forksafe_prof._native.core import decode_fields, encode_field

# The name of the `fsprof` object, and the tag of its JSON.
_SUMMARY_NAME = encode_field(schema.Metadata.NAME, b"fsprof") + encode_field(schema.Metadata.JSON, b"")[:1]
_BEFORE_SUMMARY = 1_000_000  # a block is closed once it has far less than this
_REMEMBERED_BYTES = 16_000_000
_EVENT_BYTES = 600
_MOST_ARGUMENTS = 50_000
_LONGEST_ARGUMENT = 100
_Unwanted = Container[tuple[str, int | str]]  # the category and pid of slices to leave out
_SKIPPED: Event = {}

_NOT_TEXT = re.compile(rb"[\x01-\x08\x0e-\x1f]")
_PACKET_START = re.compile(rb"\x0a([\x80-\xff]{0,8}[\x00-\x7f])")
_CUT_OFF = "it is cut off. Was it still being written or copied?"


def recognises(first: bytes) -> bool:
    """A packet starts with a line feed. So may JSON, but no other control bytes follow it there."""
    if schema.OPENING.startswith(first[: len(schema.OPENING)]):
        return len(first) > 1
    is_json = re.match(rb'\s*(\{\s*"|\[\s*\{\s*")', first)
    return first.startswith(b"\n") and not is_json and bool(_NOT_TEXT.search(first, 0, 256))


def read(first: bytes, rest: Iterator[bytes], top: Event, unwanted: _Unwanted) -> Iterator[list[Event]]:
    """Yields the events in batches, and puts the top-level keys in `top` as it passes them."""
    if not schema.OPENING[:-1].startswith(first[: len(schema.OPENING) - 1]):
        raise FormatError(
            "it looks like another tool's Perfetto trace. Convert it first: traceconv json FILE FILE.json"
        )
    packets = _packets(chain([first], rest))
    if (opening := next(packets)) != schema.OPENING:
        raise FormatError(f"it is from a newer forksafe-prof (.pftrace format {opening[-1]})")
    decoder, offset = _PacketDecoder(top, unwanted), len(opening)
    while (packet := next(packets)) != schema.CLOSING:
        try:
            batch = decoder.decode(_inflate(packet))
        except (zlib.error, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise FormatError(f"it is damaged in the block at byte {offset}") from None
        if batch:
            yield batch
        offset += len(packet)


def _packets(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields each packet with its tag and size. Raises unless the file ends right after the closing one."""
    data, offset = bytearray(), 0
    for block in blocks:
        data += block
        while start := _PACKET_START.match(data):
            size = start.end() + sum((byte & 0x7F) << 7 * index for index, byte in enumerate(start[1]))
            if size > LARGEST_VALUE:
                raise FormatError(f"it is damaged at byte {offset}, or {_over_limit(LARGEST_VALUE)}")
            if size > len(data):
                break
            packet, data = bytes(data[:size]), data[size:]
            if packet == schema.CLOSING and (data or any(blocks)):
                raise FormatError("more follows the end of the trace. To join traces, use fsprof merge")
            yield packet
            offset += size
        if not start and (len(data) >= 10 or data[:1] not in b"\n"):
            raise FormatError(f"it is damaged at byte {offset}")
    raise FormatError(_CUT_OFF)


def _inflate(packet: bytes) -> bytes:
    inflater = zlib.decompressobj()
    data = inflater.decompress(_message(_message(packet)[schema.PACKET])[Packet.COMPRESSED], LARGEST_SUMMARY)
    largest = LARGEST_SUMMARY if _SUMMARY_NAME in data[:_BEFORE_SUMMARY] else LARGEST_VALUE
    if len(data) >= largest:
        raise FormatError(_over_limit(largest))
    if not inflater.eof:
        raise ValueError
    return data


def _over_limit(largest: int) -> str:
    return f"one of its values is over the limit of {largest // 10**6} MB"


def _message(data: bytes) -> dict[int, Any]:
    return dict(decode_fields(data))


class _PacketDecoder:
    def __init__(self, top: Event, unwanted: _Unwanted) -> None:
        self._top = top
        self._unwanted = unwanted
        self._texts: dict[tuple[int, int], str] = {}
        self._tracks: dict[int, Event] = {}
        # Decoded events by their bytes: most differ from an earlier one only in time, which is kept apart.
        self._known: dict[bytes, tuple[int, Event]] = {}
        self._known_bytes = 0
        self._known_arguments: dict[bytes, tuple[str, object]] = {}
        self._batch: list[Event] = []
        self._open: list[tuple[int, Event]] = []

    def decode(self, block: bytes) -> list[Event]:
        """Returns the events that are complete: none while a slice still waits for its end.

        That wait is short. The writer puts an end right after its begin, except in slices of no length.
        """
        batch, open, known = self._batch, self._open, self._known
        event_field, time_field, end_type = Packet.EVENT, Packet.TIMESTAMP, Type.END
        for _, data in decode_fields(block):
            packet = dict(decode_fields(data))
            if (encoded := packet.get(event_field)) is None:
                self._define(packet)
                continue
            time_ns = packet[time_field]
            type, event = known.get(encoded) or self._decode_event(encoded)
            if type == end_type:
                start_ns, event = open.pop()
                if event is not _SKIPPED:
                    event["dur"] = (time_ns - start_ns) / 1000
                continue
            if event is _SKIPPED:
                open.append((time_ns, event))
                continue
            event = event.copy()
            event["ts"] = time_ns / 1000
            if "args" in event:
                event["args"] = event["args"].copy()
            if type == Type.BEGIN:
                open.append((time_ns, event))
            batch.append(event)
        if open:
            return []
        self._batch = []
        return batch

    def _define(self, packet: dict[int, Any]) -> None:
        for table, data in decode_fields(packet.get(Packet.INTERNED, b"")):
            entry = _message(data)
            self._texts[table, entry[schema.ENTRY_ID]] = entry[schema.ENTRY_TEXT].decode()
        for _, data in decode_fields(packet.get(Packet.CHROME_EVENTS, b"")):
            entry = _message(data)
            self._top[entry[schema.Metadata.NAME].decode()] = json.loads(entry[schema.Metadata.JSON])
        if Packet.TRACK in packet:
            self._define_track(_message(packet[Packet.TRACK]))

    def _define_track(self, descriptor: dict[int, Any]) -> None:
        if Descriptor.COUNTER in descriptor:
            pid = self._tracks[descriptor[Descriptor.PARENT]]["pid"]
            place = {"pid": pid, "tid": pid, "name": descriptor[Descriptor.NAME].decode()}
        else:
            task = _message(descriptor.get(Descriptor.THREAD) or descriptor[Descriptor.PROCESS])
            place = {"pid": int(task[Task.PID]), "tid": int(task.get(Task.TID, 0))}
            for number, kind in ((Task.PROCESS_NAME, "process_name"), (Task.THREAD_NAME, "thread_name")):
                if number in task:
                    args = {"name": task[number].decode()}
                    self._batch.append({"ph": "M", "name": kind, **place, "ts": 0.0, "args": args})
        self._tracks[descriptor[Descriptor.UUID]] = place

    def _decode_event(self, encoded: bytes) -> tuple[int, Event]:
        pairs = decode_fields(encoded)
        fields = dict(pairs)
        type = fields.get(TrackEvent.TYPE, Type.LEGACY)
        place, category = self._tracks[fields[TrackEvent.TRACK]], self._text(schema.CATEGORIES, fields)
        if (category, place["pid"]) in self._unwanted and type == Type.BEGIN:
            return type, _SKIPPED
        event = {"name": self._text(schema.NAMES, fields), **place}
        args = self._arguments(pairs, TrackEvent.ANNOTATION)
        if type == Type.BEGIN:
            event.update(ph="X", cat=category, args=args)
        elif type == Type.INSTANT:
            event.update(ph="i", s="t", cat=category)
        elif type == Type.COUNTER:
            value = fields.get(TrackEvent.INTEGER, fields.get(TrackEvent.REAL))
            event.update(ph="C", cat="counter", args={"value": value})
        elif type != Type.END:
            event |= _legacy(_message(fields[TrackEvent.LEGACY]))
            event |= {key: value for key, value in (("cat", category), ("args", args)) if value}
        self._known_bytes += 20 * len(encoded) + _EVENT_BYTES
        if self._known_bytes > _REMEMBERED_BYTES:
            self._known.clear()
            self._known_bytes = 0
        known = self._known[encoded] = type, event
        return known

    def _text(self, kind: schema.Interned, fields: dict[int, Any]) -> str:
        if kind.by_id in fields:
            return self._texts[kind.table, fields[kind.by_id]]
        return str(fields.get(kind.in_full, b""), "utf-8")

    def _arguments(self, pairs: list[tuple[int, Any]], wanted: int) -> Event:
        known = self._known_arguments
        return dict([known.get(data) or self._argument(data) for number, data in pairs if number == wanted])

    def _argument(self, data: bytes) -> tuple[str, object]:
        entry = decode_fields(data)
        found = self._text(schema.KEYS, dict(entry)), self._value(entry)
        if len(data) <= _LONGEST_ARGUMENT:
            if len(self._known_arguments) >= _MOST_ARGUMENTS:
                self._known_arguments.clear()
            self._known_arguments[data] = found
        return found

    def _value(self, pairs: list[tuple[int, Any]]) -> object:
        number, value = pairs[-1] if pairs else (0, b"")  # after the key, if it has one
        if number in (Annotation.INTEGER, Annotation.REAL):
            return value
        if number in (schema.VALUES.by_id, schema.VALUES.in_full):
            return self._text(schema.VALUES, {number: value})
        if number == Annotation.UNSIGNED:
            return value % 2**64
        if number == Annotation.BOOL:
            return bool(value)
        if number == Annotation.ITEM:
            return [self._value(decode_fields(data)) for kind, data in pairs if kind == number]
        if number == Annotation.ENTRY:
            return self._arguments(pairs, number)
        return json.loads(value) if number == Annotation.JSON else None


def _legacy(fields: dict[int, Any]) -> Event:
    event: Event = {"ph": chr(fields[Legacy.PHASE])}
    if Legacy.ID in fields:
        event["id"] = fields[Legacy.ID]
    if Legacy.BINDS_TO_ENCLOSING in fields:
        event["bp"] = "e"
    if Legacy.SCOPE in fields:
        event["s"] = schema.SCOPES[fields[Legacy.SCOPE] - 1]
    return event
