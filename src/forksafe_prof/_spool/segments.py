"""Finds a spool's segments and splits them into records."""

from __future__ import annotations

import os

from forksafe_prof._base.errors import FormatError
from forksafe_prof._native import core
from forksafe_prof._spool import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

Record = tuple[int, int, int, bytes]  # type, thread, time, body
_KINDS = (layout.SEGMENT_APPEND, layout.SEGMENT_OPEN_CALLS, layout.SEGMENT_THINNED)


class SegmentFile:
    def __init__(self, path: str, writer: int, sequence: int, generation: int = 0) -> None:
        self.path, self.writer, self.sequence, self.generation = path, writer, sequence, generation
        self.is_thinned = sequence == layout.THINNED_SEQUENCE


def segment_files(spool: str) -> dict[str, list[SegmentFile]]:
    """Each worker's segments: by generation, by writer, and then in the order written."""
    found: dict[str, list[SegmentFile]] = {}
    for name in os.listdir(spool):
        parts = name.removesuffix(".seg").split("-")
        if name.endswith(".seg") and len(parts) in (4, 5) and all(map(str.isdecimal, parts)):
            pid, birth_ns, *place = map(int, parts)
            found.setdefault(layout.worker_id(pid, birth_ns), []).append(
                SegmentFile(f"{spool}/{name}", *place)
            )
    for files in found.values():
        files.sort(key=lambda file: (file.generation, file.writer, not file.is_thinned, file.sequence))
    return found


def segments_by_worker(spool: str) -> dict[str, list[str]]:
    """The paths of `segment_files`."""
    return {worker: [file.path for file in files] for worker, files in segment_files(spool).items()}


def writer_of(path: str) -> int:
    """Of a path that `segment_files` gave."""
    return int(os.path.basename(path).split("-")[2])


def namespace_of(path: str) -> int | None:
    """The writer's pid namespace, once its header is there."""
    try:
        with open(path, "rb", buffering=0) as file:
            data = file.read(layout.SEGMENT.size)
    except OSError:
        return None
    whole = len(data) == layout.SEGMENT.size and data.startswith(layout.SEGMENT_MAGIC)
    return layout.SEGMENT.unpack(data)[7] if whole else None


class Segment:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.ppid = self.writer = 0
        self._first = self._size = 0
        if not any(data[:8]):
            return  # its writer was killed before it published the header
        if len(data) < layout.SEGMENT.size:
            raise FormatError("is cut short")
        magic, version, kind, self._first, _, self.ppid, _, _, self._size, self.writer, _, clock, _ = (
            layout.SEGMENT.unpack_from(data)
        )
        if magic != layout.SEGMENT_MAGIC or self._first < layout.SEGMENT.size:
            raise FormatError("has a damaged header")
        if version > layout.VERSION or kind not in _KINDS or clock != layout.CLOCK_MONOTONIC:
            raise FormatError(f"is from a newer forksafe-prof (format {version}, kind {kind}, clock {clock})")

    def records(self) -> Iterator[Record]:
        """Every whole record; then a FormatError if the file was cut or damaged there."""
        data, offset, end = self._data, self._first, min(len(self._data), self._size)
        while offset + layout.RECORD.size <= end:
            records, offset = core.split_records(data, offset, end)
            if not records:
                word = layout.RECORD.unpack_from(data, offset)[0]
                if not word or offset + (word >> 8) > end >= len(data) < self._size:
                    break
                raise FormatError(f"is damaged at byte {offset}")
            yield from records
        if len(data) < self._size:
            raise FormatError(f"is cut short at byte {len(data)}")
