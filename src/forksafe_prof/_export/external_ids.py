"""Kineto's `External id`, which joins a CUDA call and its work to the operator or span that made the call.

Spans, operators and GPU records have a writer each, and are exported in that order. So the calls are read
ahead, each span and operator claims those inside it, and a call's owner is known when its turn comes.
"""

import contextlib
import heapq
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

from forksafe_prof._base.errors import FormatError
from forksafe_prof._export.cuda_calls import read_calls
from forksafe_prof._export.torch_threads import Operator, match_threads
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.segments import Record, Segment, writer_of


def records_of(segments: list[str], writer: int) -> Iterator[Record]:
    for path in segments:
        if writer_of(path) == writer:
            with open(path, "rb") as file, contextlib.suppress(FormatError):  # the timeline reports damage
                yield from Segment(file.read()).records()


def _operator_batches(segments: list[str]) -> Iterator[list[Operator]]:
    """But for thinned ones, since a launch that is in none of those may still have been in an operator."""
    is_thinned = any(record[0] == layout.LEFT_OUT for record in records_of(segments, layout.OPERATOR_WRITER))
    for kind, _, _, body in records_of(segments, layout.OPERATOR_WRITER):
        if is_thinned:
            is_thinned = kind != layout.LEFT_OUT
        elif kind == layout.OPERATORS and body:
            end = 8 + bodies.U64.unpack_from(body)[0] * layout.OPERATOR.size
            if end <= len(body):
                yield list(layout.OPERATOR.iter_unpack(body[8:end]))


class ExternalIds:
    """Of one recording of a process. It is false if that made no CUDA call, and then has no ids."""

    def __init__(self, segments: list[str], os_pid: int, unused: Iterator[int]) -> None:
        self.unused = unused  # shared by the processes of a trace
        self.calls = read_calls(records_of(segments, layout.GPU_WRITER))
        others = {tid: calls for tid, calls in self.calls.items() if tid != os_pid}
        self.torch_threads = match_threads(_operator_batches(segments), others)

    def __bool__(self) -> bool:
        return bool(self.calls)

    def free(self) -> None:
        """Once the records are read. Timelines are in cycles, so those of many ranks would pile up."""
        self.calls.clear()
        vars(self).pop("_by_correlation", None)

    def of_work(self, correlation: int) -> int:
        """The id of the call with that number from CUPTI, or 0. Every claim must have been made."""
        correlations, ids = self._by_correlation
        index = bisect_left(correlations, correlation)
        return ids[index] if index < len(ids) and correlations[index] == correlation else 0

    @cached_property
    def _by_correlation(self) -> tuple["array[int]", "array[int]"]:
        """CUPTI numbers calls as they begin, so each thread's are in order already."""
        correlations, ids = array("I"), array("I")
        threads = (zip(calls.correlations, calls.ids, strict=True) for calls in self.calls.values())
        for correlation, external_id in heapq.merge(*threads):
            if external_id:
                correlations.append(correlation)
                ids.append(external_id)
        return correlations, ids
