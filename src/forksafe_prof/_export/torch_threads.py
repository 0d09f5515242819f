"""Finds which thread of the OS each of torch's own threads is. Its profiler gives them only a serial number.

A thread's launches lie inside its own operators. Another thread's fall between them, or across their edges.
"""

from collections import Counter
from collections.abc import Iterable

from forksafe_prof._export.cuda_calls import ThreadCalls
from forksafe_prof._spool import layout

Operator = tuple[int, int, int, int, int, int]  # as `layout.OPERATOR`

_CLOCK_ERROR_NS = 1000
_LEAST_OPERATORS = 5  # that hold launches; fewer can do so by chance
_MOST_MISFITS = 0.02  # of the launches, so that one stray does not cost all the others their operators
_INSIDE, _ACROSS = 1, 2


class _Fit:
    """Of one OS thread's launches in one torch thread's operators."""

    def __init__(self, calls: ThreadCalls) -> None:
        self._calls = calls
        self._marks = bytearray(len(calls.starts))
        self._operators = 0

    def add(self, start_ns: int, end_ns: int) -> None:
        calls, marks, is_innermost = self._calls, self._marks, False
        for index in calls.overlapping(start_ns, end_ns):
            if not calls.is_launch[index]:
                continue
            low_ns, high_ns = calls.starts[index] + _CLOCK_ERROR_NS, calls.ends[index] - _CLOCK_ERROR_NS
            if low_ns < start_ns < high_ns or low_ns < end_ns < high_ns:
                marks[index] = _ACROSS
            elif not marks[index] and calls.is_mostly_in(index, start_ns, end_ns):
                marks[index], is_innermost = _INSIDE, True
        self._operators += is_innermost

    def is_good(self, launches: int) -> bool:
        misfits = launches - self._marks.count(_INSIDE)
        return self._operators >= _LEAST_OPERATORS and misfits <= _MOST_MISFITS * launches


def _without_main_ranges(batch: list[Operator]) -> list[Operator]:
    """One of those can have begun long before its batch, in a stretch whose other operators are missing."""
    return [row for row in batch if row[4] or not row[5] & layout.IS_ANNOTATION]


def match_threads(batches: Iterable[list[Operator]], threads: dict[int, ThreadCalls]) -> dict[int, int]:
    """OS threads by torch's numbers. A thread that fits two is left out, and so are two that fit one."""
    threads = {tid: calls for tid, calls in threads.items() if calls.is_launch.count(1) >= _LEAST_OPERATORS}
    if not threads:
        return {}
    fits: dict[tuple[int, int], _Fit] = {}
    # Only the launches within a batch's time count, since torch's profiler may have been off between batches.
    judged = {tid: bytearray(len(calls.starts)) for tid, calls in threads.items()}
    for batch in filter(None, map(_without_main_ranges, batches)):
        from_ns, to_ns = min(row[0] for row in batch), max(row[1] for row in batch)
        active = []
        for tid, calls in threads.items():
            if found := calls.overlapping(from_ns, to_ns):
                judged[tid][found.start : found.stop] = calls.is_launch[found.start : found.stop]
                active.append(tid)
        for start_ns, end_ns, _, _, number, flags in batch:
            if number and not flags & layout.IS_ASYNC:
                for tid in active:
                    fit = fits.get((number, tid)) or fits.setdefault((number, tid), _Fit(threads[tid]))
                    fit.add(start_ns, end_ns)
    pairs = [(number, tid) for (number, tid), fit in fits.items() if fit.is_good(judged[tid].count(1))]
    numbers, tids = Counter(number for number, _ in pairs), Counter(tid for _, tid in pairs)
    return {number: tid for number, tid in pairs if numbers[number] == tids[tid] == 1}
