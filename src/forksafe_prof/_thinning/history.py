"""What one writer has written so far: reads the older part, and puts a thinned segment in its place."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice

from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.units import NEVER_NS
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.segments import Record, Segment, SegmentFile
from forksafe_prof._spool.thinned import Thinned, WriterFiles

_START_BYTES = layout.SEGMENT.size + layout.RECORD.size


def _read(path: str, size: int = -1) -> bytes:
    with open(path, "rb") as file:
        return file.read(size)


def _first_ns(start: bytes) -> int | None:
    """Of a segment's first record, if it has one."""
    if len(start) < _START_BYTES or not start.startswith(layout.SEGMENT_MAGIC):
        return None
    word, _, time_ns = layout.RECORD.unpack_from(start, layout.SEGMENT.size)
    return time_ns if word else None


def _time_ns(record: Record) -> int:
    """An idle sampler's tick changes in place, so it can tell of a time long after it was written."""
    kind, _, time_ns, body = record
    return (
        bodies.TICK.unpack_from(body)[0] if kind == layout.TICK and len(body) >= bodies.TICK.size else time_ns
    )


def _packed(records: Iterable[Record]) -> bytes:
    parts: list[bytes] = []
    for kind, thread, time_ns, body in records:
        padding = -len(body) % 8
        size = layout.RECORD.size + len(body) + padding
        parts += layout.RECORD.pack(size << 8 | kind, thread, time_ns), body, bytes(padding)
    return b"".join(parts)


def remove(capture: Capture, files: Iterable[SegmentFile]) -> None:
    for file in files:
        # Counted first, or the owner could take it for one that somebody else has deleted.
        capture.control.adjust(-os.path.getsize(file.path), 0, 1)
        os.unlink(file.path)


def remove_unfinished(capture: Capture, last: SegmentFile) -> None:
    """A process often ends while one of its writers is making a segment, which then has no header."""
    is_workers_first = not last.writer and not last.sequence  # that may be all that shows the worker
    if is_workers_first or last.is_thinned or any(start := _read(last.path, len(layout.SEGMENT_MAGIC))):
        return
    if start:
        remove(capture, [last])
    else:  # it has not been counted as made
        os.unlink(last.path)


class History:
    """A segment may be touched only once its writer has gone on to the next, or has ended."""

    def __init__(self, capture: Capture, found: WriterFiles, has_ended: bool) -> None:
        self._capture = capture
        self.worker, self.generation, self.writer = found[:3]
        self.files = found.files
        self.thinned = found.thinned or Thinned()
        self._has_ended = has_ended
        self._rest: list[Record] = []  # of the last file that `older` read
        self._read_count = 0

    @cached_property
    def stretches(self) -> list[tuple[int, int, int]]:
        """For each file that may be touched: when its whole records begin and end, and their size."""
        starts_ns = [
            self.thinned.whole_from_ns if file.is_thinned else _first_ns(_read(file.path, _START_BYTES))
            for file in self.files
        ]
        found = []
        for file, start_ns, end_ns in zip(self.files, starts_ns, [*starts_ns[1:], None], strict=True):
            size = os.path.getsize(file.path)
            if end_ns is None and not (file.is_thinned or (self._has_ended and file is self.files[-1])):
                break
            if end_ns is None:
                end_ns, size = self._end_of(file)
            if file.is_thinned:
                size -= layout.SEGMENT.size + len(self.thinned.pack()) + self.thinned.size
            found.append((end_ns if start_ns is None else start_ns, end_ns, max(size, 0)))
        return found

    def _end_of(self, file: SegmentFile) -> tuple[int, int]:
        data = _read(file.path)
        if (
            file.is_thinned
            and len(data) <= layout.SEGMENT.size + len(self.thinned.pack()) + self.thinned.size
        ):
            return self.thinned.whole_from_ns, 0
        try:
            return max(map(_time_ns, Segment(data).records()), default=0), len(data.rstrip(b"\0"))
        except FormatError:
            return NEVER_NS, 0

    def has_ended_by(self, time_ns: int) -> bool:
        return self._has_ended and len(self.stretches) == len(self.files) and self.stretches[-1][1] < time_ns

    def _touchable(self, cut_ns: int) -> list[tuple[int, int, int]]:
        """A last segment is left until all of it is old."""
        stays = len(self.stretches) == len(self.files) and not self.files[-1].is_thinned
        return self.stretches[:-1] if stays and not self.has_ended_by(cut_ns) else self.stretches

    def older_bytes(self, cut_ns: int) -> int:
        """About how much `older` has to give, besides what was thinned before."""
        return sum(
            size if end_ns < cut_ns else size * (cut_ns - start_ns) // max(end_ns - start_ns, 1)
            for start_ns, end_ns, size in self._touchable(cut_ns)
            if start_ns < cut_ns
        )

    def older(self, cut_ns: int) -> Iterator[Iterable[Record]]:
        """The thinned records, and the others until about then, a file at a time. Read each to its end.

        Damage raises FormatError. The writer is then best left alone, for the export to report.
        """
        if not any(_read(self.files[0].path, len(layout.SEGMENT_MAGIC))):
            raise FormatError("has been emptied")
        self._rest, self._read_count = [], 0
        for file, (start_ns, end_ns, _) in zip(self.files, self._touchable(cut_ns), strict=False):
            if self._rest or (start_ns >= cut_ns and not file.is_thinned):
                break
            records = Segment(_read(file.path)).records()
            self._read_count += 1
            if end_ns < cut_ns:
                yield records
            else:
                thinned = islice(records, self.thinned.records if file.is_thinned else 0)
                yield chain(thinned, self._until(records, cut_ns))

    def _until(self, records: Iterator[Record], cut_ns: int) -> Iterator[Record]:
        for record in records:
            if _time_ns(record) >= cut_ns:
                self._rest = [record, *records]
                return
            yield record

    def replace(self, records: Sequence[Record], facts: Thinned, folded: Sequence["History"] = ()) -> None:
        """These take the place of all that `older` gave, and of the whole of each of `folded`."""
        capture, first = self._capture, self.files[0]
        done = [file for file in self.files[: self._read_count] if not file.is_thinned]
        body = _packed(records)
        facts = facts._replace(
            next_sequence=done[-1].sequence + 1 if done else self.thinned.next_sequence,
            records=len(records),
            size=len(body),
            folded=tuple(other.worker for other in folded),
        )
        body += _packed(self._rest)
        header_size = layout.SEGMENT.size + len(facts.pack())
        size, sequence = header_size + len(body), layout.THINNED_SEQUENCE
        ids = layout.SEGMENT.unpack(_read(first.path, layout.SEGMENT.size))[4:8]
        start = layout.SEGMENT_MAGIC, layout.VERSION, layout.SEGMENT_THINNED, header_size
        place = self.writer, sequence, layout.CLOCK_MONOTONIC, self.generation
        ending = f"-{self.generation}.seg" if self.generation else ".seg"
        path = f"{capture.path}/{self.worker}-{self.writer}-{sequence}{ending}"
        old_size = os.path.getsize(path) if first.is_thinned else 0
        try:
            with open(f"{path}.tmp", "wb") as file:
                file.writelines((layout.SEGMENT.pack(*start, *ids, size, *place), facts.pack(), body))
            os.rename(f"{path}.tmp", path)
        except OSError:
            if os.path.exists(f"{path}.tmp"):
                os.unlink(f"{path}.tmp")
            raise
        capture.control.adjust(size - old_size, not first.is_thinned, 0)
        remove(capture, chain(done, *(other.files for other in folded)))
