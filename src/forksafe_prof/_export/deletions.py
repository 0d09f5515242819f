"""What can be read of a spool some of whose files were deleted, and what the trace says of the rest."""

import os
from itertools import chain, groupby, pairwise

from forksafe_prof._base.units import format_duration
from forksafe_prof._export.results import LATE_NS, ProcessResult
from forksafe_prof._spool import layout
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.segments import SegmentFile
from forksafe_prof._spool.thinned import Listing

_DELETED = "files in FSPROF_DIR were deleted"


def _has_bytes(file: SegmentFile) -> bool:
    try:
        return os.path.getsize(file.path) > 0
    except FileNotFoundError:
        return False  # its writer could not give it blocks, and has removed it


class Survivors:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        # For each worker, the segments of each generation that it recorded in; nearly always there is one.
        self.recordings: dict[str, list[list[str]]] = {}
        made = capture.segments_made()  # before the listing, since a worker may still add one
        listing = Listing(capture.path)
        made -= capture.segments_removed()
        for (worker, _), writers in groupby(listing.writers, key=lambda each: (each.worker, each.generation)):
            paths = [file.path for writer in writers for file in writer.files]
            self.recordings.setdefault(worker, []).append(paths)
        generations = [f.generation for files in listing.found.values() for f in files if _has_bytes(f)]
        latest = capture.control.generation()
        self._has_earlier = any(generation < latest for generation in generations)
        self._lacking = made - generations.count(latest)  # deleted too late for the owner to notice

    def segments(self) -> dict[str, list[str]]:
        return {worker: list(chain(*recordings)) for worker, recordings in self.recordings.items()}

    def notes(self) -> list[str]:
        notes = []
        if self._capture.renewed_ns:
            what = "part of what" if self._has_earlier else "all that"
            when = self._since_start(self._capture.renewed_ns)
            notes.append(f"{what} was recorded in the first {when} is missing: {_DELETED}")
        if self._lacking > 0:
            notes.append(f"data is missing: {self._lacking} of the spool's files were deleted or emptied")
        return notes

    def describe_gaps(self, process: ProcessResult, worker: str, stretches: list[tuple[int, int]]) -> None:
        """`stretches` has the start and end of each of the worker's recordings."""
        start_ns, renewed_ns = self._capture.start_ns, self._capture.renewed_ns
        due_ns = max(start_ns, layout.split_worker_id(worker)[1])
        first_ns = stretches[0][0]
        lacks_start = due_ns < renewed_ns and (renewed_ns <= first_ns or first_ns - due_ns > LATE_NS)
        gaps = [(due_ns, first_ns)] if lacks_start else []
        gaps += [(before[1], after[0]) for before, after in pairwise(stretches)]
        if gaps:
            times = (
                f"for {format_duration(max(to - at, 0))} from {self._since_start(at)}" for at, to in gaps
            )
            process.reasons.append(f"it is missing {' and '.join(times)}: {_DELETED}")
        if process.recorded_ns and stretches[1:]:
            process.recorded_ns = (max(stretches[0][0] - start_ns, 0), process.recorded_ns[1])

    def _since_start(self, time_ns: int) -> str:
        return format_duration(max(time_ns - self._capture.start_ns, 0))
