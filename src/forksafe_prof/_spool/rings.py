"""Reads the flight recorder's rings while their writers go on. _native/record/ring.h has the layout."""

import os
from collections.abc import Iterator
from operator import itemgetter
from struct import Struct
from typing import NamedTuple

from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.fields import Fields, unpack_fields
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.segments import Record, Segment

MARKS, SAMPLES = 0, 1  # a ring's two lanes; each reuses only its own chunks

# After a segment's header: when it began, events dropped, when its open spans last did not fit, chunk count
_HEADER = Struct("<QQQI4x")
_CHUNK = Struct("<QII")  # turn << 20 | bytes used, offset, lane
_INDEX = Struct("<QQi")  # a `Shortage`
_HEADER_BYTES = 4096
_USED_BITS = 20
_TRIES = 50


class Chunk(NamedTuple):
    turn: int  # its place in the order in which its lane's chunks were filled
    data: bytes


class Shortage(NamedTuple):
    """What was lost because there were more workers than rings."""

    evicted_ns: int  # the latest moment held by a ring that was given to another worker
    refused_ns: int  # when a worker last got no ring
    refusal: int  # the errno of that


def read_shortage(ring_pool: str) -> Shortage:
    try:
        with open(f"{ring_pool}/index", "rb") as file:
            return Shortage(*_INDEX.unpack(file.read(_INDEX.size).ljust(_INDEX.size, b"\0")))
    except FileNotFoundError:
        return Shortage(0, 0, 0)


def segment_header(pid: int, ppid: int, birth_ns: int, namespace: int, size: int) -> bytes:
    """For an append-only segment with `size` bytes of records."""
    first = layout.SEGMENT.size
    kind = (layout.SEGMENT_MAGIC, layout.VERSION, layout.SEGMENT_APPEND, first)
    return layout.SEGMENT.pack(*kind, pid, ppid, birth_ns, namespace, first + size, 0, 0, 0, 0)


class Unpublished(Exception):
    """The ring has no header yet: its worker is creating it, or was killed doing so."""


class RingCopy:
    """A copy of one moment. Raises FormatError if nothing can be had from the file."""

    def __init__(self, path: str) -> None:
        self.damage: list[str] = []
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            self.lanes = next((lanes for _ in range(_TRIES) if (lanes := self._copy(fd))), None) or ([], [])
        finally:
            os.close(fd)
        self.worker = layout.worker_id(self.pid, self.birth_ns)
        self.facts: Fields = {}
        self.last_ns = self.began_ns
        noted: list[tuple[int, bytes]] = []
        for lane in self.lanes:
            for chunk in lane[-2:]:  # the newest may have only just begun
                for kind, _, time_ns, body in self.records(chunk):
                    self.last_ns = max(self.last_ns, time_ns)
                    if kind == layout.PROCESS:
                        noted.append((time_ns, body))
                    elif kind == layout.TICK and len(body) >= bodies.TICK.size:  # it changes in place
                        self.last_ns = max(self.last_ns, bodies.TICK.unpack_from(body)[0])
        for _, body in sorted(noted, key=itemgetter(0)):  # either lane may have the latest
            self.facts |= unpack_fields(body)
        if not self.facts:
            raise FormatError(self.damage[0] if self.damage else "does not say whose it is")

    def _copy(self, fd: int) -> tuple[list[Chunk], list[Chunk]] | None:
        """Keeps the chunks that were not reused during the copy. None if a lane's newest one was."""
        before = self._table(fd)
        copies = [os.pread(fd, used, offset) for _, used, offset, _ in before]
        after = self._table(fd)
        lanes: tuple[list[Chunk], list[Chunk]] = ([], [])
        for (turn, used, _, lane), data, (turn_after, *_) in zip(before, copies, after, strict=False):
            if turn and turn == turn_after:
                lanes[lane].append(Chunk(turn, data))
                if len(data) < used:
                    self._note_damage("is cut short")
        for number, chunks in enumerate(lanes):
            chunks.sort()
            newest = max((turn for turn, _, _, lane in before if lane == number), default=0)
            if newest and (not chunks or chunks[-1].turn != newest):
                return None
        return lanes

    def _table(self, fd: int) -> list[tuple[int, int, int, int]]:
        """Each chunk's turn, bytes used, offset and lane."""
        data = os.pread(fd, _HEADER_BYTES, 0)
        if not any(data[:8]):
            raise Unpublished
        if len(data) < _HEADER_BYTES:
            raise FormatError("is cut short")
        magic, version, kind, _, pid, ppid, birth_ns, namespace, *_, clock, _ = layout.SEGMENT.unpack_from(
            data
        )
        self.pid, self.ppid, self.birth_ns, self.namespace = map(int, (pid, ppid, birth_ns, namespace))
        self.began_ns, self.dropped, self.crowded_ns, count = map(
            int, _HEADER.unpack_from(data, layout.SEGMENT.size)
        )
        if magic != layout.SEGMENT_MAGIC:
            raise FormatError("is not a ring")
        if version > layout.VERSION or kind != layout.SEGMENT_RING or clock != layout.CLOCK_MONOTONIC:
            raise FormatError(f"is from a newer forksafe-prof (format {version}, kind {kind}, clock {clock})")
        entries = _CHUNK.iter_unpack(data[layout.SEGMENT.size + _HEADER.size :][: count * _CHUNK.size])
        return [
            (state >> _USED_BITS, state & (1 << _USED_BITS) - 1, offset, lane)
            for state, offset, lane in entries
            if lane in (MARKS, SAMPLES)
        ]

    def records(self, chunk: Chunk) -> Iterator[Record]:
        """Damage costs the rest of the chunk, and is noted."""
        try:
            yield from Segment(segment_header(0, 0, 0, 0, len(chunk.data)) + chunk.data).records()
        except FormatError:
            self._note_damage("is damaged")

    def _note_damage(self, what: str) -> None:
        if not self.damage:
            self.damage.append(what)
