"""The times of a process's CUDA calls, read ahead of the operators and spans that they were made in."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from forksafe_prof._formats.sink import Track
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.gpu_records import CALL, LAUNCHES
from forksafe_prof._spool.segments import Record

_NONE = range(0)


class ThreadCalls:
    """One thread's calls by their start, as columns of 34 bytes a call.

    A call inside another has the outer one's times, so the ends are in order too.
    """

    def __init__(self) -> None:
        self.starts, self.ends, self.correlations = array("Q"), array("Q"), array("I")
        self.is_launch = bytearray()
        self.ids = array("I")  # of the innermost operator or span so far, or 0
        self._owner_starts = array("Q")
        self._is_crossed = bytearray()  # by the start or the end of an operator
        self.operator_track: Track | None = None

    def add(self, start_ns: int, end_ns: int, correlation: int, is_launch: bool) -> None:
        index = len(self.starts)
        if index and start_ns < self.starts[-1]:
            index = bisect_right(self.starts, start_ns)
        self.starts.insert(index, start_ns)
        self.ends.insert(index, end_ns if end_ns > start_ns else start_ns)
        self.correlations.insert(index, correlation)
        self.is_launch.insert(index, is_launch)

    def finish(self) -> None:
        starts, ends, count = self.starts, self.ends, len(self.starts)
        for index in range(1, count):
            if starts[index] < ends[index - 1]:
                starts[index], ends[index] = starts[index - 1], ends[index - 1]
        self.ids, self._owner_starts = array("I", [0]) * count, array("Q", [0]) * count
        self._is_crossed = bytearray(count)

    def overlapping(self, start_ns: int, end_ns: int) -> range:
        starts, first = self.starts, bisect_right(self.ends, start_ns)
        if first == len(starts) or starts[first] >= end_ns:  # as for most operators
            return _NONE
        return range(first, bisect_left(starts, end_ns, first))

    def claim(self, external_id: int, start_ns: int, end_ns: int, is_operator: bool) -> None:
        """Takes the calls in that time, but for those that something which began no earlier has taken."""
        starts, ends, owner_starts = self.starts, self.ends, self._owner_starts
        for index in self.overlapping(start_ns, end_ns):
            if starts[index] < start_ns or ends[index] > end_ns:
                self._is_crossed[index] |= is_operator
                if not self.is_mostly_in(index, start_ns, end_ns):
                    continue
            if start_ns > owner_starts[index]:
                owner_starts[index], self.ids[index] = start_ns, external_id

    def is_mostly_in(self, index: int, start_ns: int, end_ns: int) -> bool:
        """Operators are timed by torch's clock, which we match to ours only to about a microsecond."""
        call_start_ns, call_end_ns = self.starts[index], self.ends[index]
        if start_ns <= call_start_ns and call_end_ns <= end_ns:
            return True
        return 2 * (min(call_end_ns, end_ns) - max(call_start_ns, start_ns)) > call_end_ns - call_start_ns

    def place(self, start_ns: int) -> tuple[int, Track | None]:
        """A call's id, and the row of the thread's operators if it nests there."""
        index = bisect_right(self.starts, start_ns) - 1
        return self.ids[index], None if self._is_crossed[index] else self.operator_track


def read_calls(records: Iterable[Record]) -> dict[int, ThreadCalls]:
    """By thread."""
    threads: dict[int, ThreadCalls] = {}
    launch_names = set()
    for kind, thread, _, body in records:
        if kind == layout.GPU_CALL and len(body) >= CALL.size:
            start_ns, end_ns, name, correlation, _, _ = CALL.unpack_from(body)
            calls = threads.get(thread) or threads.setdefault(thread, ThreadCalls())
            calls.add(start_ns, end_ns, correlation, name in launch_names)
        elif kind == layout.GPU_NAME and LAUNCHES.search(body[12:].decode("latin-1")):
            launch_names.add(bodies.U64.unpack_from(body)[0])
    for calls in threads.values():
        calls.finish()
    return threads
