"""A writer's thinned segment, which takes the place of its older ones, and which segments still count.

It is put in place by one rename, and says what it replaces. So a process that is killed before it has deleted
those leaves nothing that would be read twice.
"""

from __future__ import annotations

from itertools import groupby
from struct import Struct
from struct import error as StructError
from typing import NamedTuple

from forksafe_prof._spool import layout
from forksafe_prof._spool.segments import SegmentFile, segment_files

# It follows the usual header. The fields of `Thinned`, and then for each of `folded` a `_WORKER`.
_HEADER = Struct("<IIQQQII?3xI")
_WORKER = Struct("<QQ")  # pid, birth


class Thinned(NamedTuple):
    """What the header of a thinned segment says. Its records are the thinned ones, then some as they were."""

    next_sequence: int = 0  # it replaces the writer's segments before this one
    records: int = 0  # how many thinned ones it has
    size: int = 0  # of those, in bytes
    whole_from_ns: int = 0  # nothing from then on was thinned
    period_ns: int = 0  # of coarse samples
    states: int = 0  # how many coarse samples it has
    totals: int = 0  # and how many rows of totals
    left_out: bool = False  # whether any events were
    folded: tuple[str, ...] = ()  # it also replaces these workers' segments of the same writer

    def pack(self) -> bytes:
        workers = (_WORKER.pack(*layout.split_worker_id(worker)) for worker in self.folded)
        return _HEADER.pack(*self[:-1], len(self.folded)) + b"".join(workers)


def read_thinned(path: str) -> Thinned | None:
    """None if the file has gone or is damaged."""
    try:
        with open(path, "rb") as file:
            header_size = layout.SEGMENT.unpack(file.read(layout.SEGMENT.size))[3]
            *fields, workers = _HEADER.unpack(file.read(_HEADER.size))
            if header_size != layout.SEGMENT.size + _HEADER.size + workers * _WORKER.size:
                return None
            rows = _WORKER.iter_unpack(file.read(workers * _WORKER.size))
            return Thinned._make((*fields, tuple(layout.worker_id(*row) for row in rows)))
    except (FileNotFoundError, StructError):
        return None


class WriterFiles(NamedTuple):
    """The segments of one writer that can be read, in order."""

    worker: str
    generation: int
    number: int
    files: list[SegmentFile]
    thinned: Thinned | None  # of the first of them


class Listing:
    def __init__(self, spool: str) -> None:
        self.found = segment_files(spool)
        self.writers: list[WriterFiles] = []
        self.replaced: list[SegmentFile] = []  # a thinned segment has what these had
        headers = {
            f.path: read_thinned(f.path) for files in self.found.values() for f in files if f.is_thinned
        }
        folded = {
            (worker, file.generation, file.writer)
            for files in self.found.values()
            for file in files
            if (header := headers.get(file.path))
            for worker in header.folded
        }
        for worker, files in self.found.items():
            for place, group in groupby(files, key=lambda file: (file.generation, file.writer)):
                of_writer = list(group)
                if (worker, *place) in folded:
                    self.replaced += of_writer
                elif readable := self._readable(of_writer, headers.get(of_writer[0].path)):
                    self.writers.append(WriterFiles(worker, *place, readable, headers.get(readable[0].path)))

    def _readable(self, files: list[SegmentFile], thinned: Thinned | None) -> list[SegmentFile]:
        """Records use what earlier segments defined, so they end at the first segment that is missing.

        Spans need no definitions, so their writer may lack its first segments.
        """
        first = [file for file in files[:1] if file.is_thinned]
        rest = files[len(first) :]
        if thinned:
            due = thinned.next_sequence
            self.replaced += [file for file in rest if file.sequence < due]
            rest = [file for file in rest if file.sequence >= due]
        else:
            due = rest[0].sequence if rest and rest[0].writer == 0 else 0
        return first + [file for number, file in enumerate(rest, due) if file.sequence == number]
