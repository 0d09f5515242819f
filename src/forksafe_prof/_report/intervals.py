"""Set operations on time, as streams of (start, end) that are sorted and do not overlap."""

import heapq
from collections.abc import Iterable, Iterator
from operator import itemgetter

from forksafe_prof._report.rows import Row

Interval = tuple[int, int]


def union(*sources: Iterable[Row]) -> Iterator[Interval]:
    """Each source is sorted by start, and its rows begin with a start and an end. They may overlap."""
    rows = iter(heapq.merge(*sources) if len(sources) != 1 else sources[0])
    if (first := next(rows, None)) is None:
        return
    start, end = first[0], first[1]
    for row in rows:
        if row[0] > end:
            yield start, end
            start, end = row[0], row[1]
        elif row[1] > end:
            end = row[1]
    yield start, end


def pieces(rows: Iterable[Row], windows: Iterable[Interval]) -> Iterator[tuple[int, int, Row]]:
    """The parts of rows that lie in the windows, each with its row. The rows must not overlap."""
    remaining = iter(windows)
    window = next(remaining, None)
    for row in rows:
        while window and window[0] < row[1]:
            start = row[0] if row[0] > window[0] else window[0]  # max() and min() take four times as long
            end = row[1] if row[1] < window[1] else window[1]
            if start < end:
                yield start, end, row
            if window[1] > row[1]:
                break
            window = next(remaining, None)
        if not window:
            return


def pieces_outside(rows: Iterable[Row], removed: Iterable[Interval]) -> Iterator[tuple[int, int, Row]]:
    return pieces(rows, _gaps(removed))


def outermost(rows: Iterable[Row]) -> Iterator[Row]:
    """Leaves out each row that begins before the last one that was kept has ended."""
    until_ns = None
    for row in rows:
        if until_ns is None or row[0] >= until_ns:
            until_ns = row[1]
            yield row


def common(one: Iterable[Interval], other: Iterable[Interval]) -> Iterator[Interval]:
    return ((start, end) for start, end, _ in pieces(one, other))


def without(kept: Iterable[Interval], removed: Iterable[Interval]) -> Iterator[Interval]:
    return ((start, end) for start, end, _ in pieces_outside(kept, removed))


def _gaps(stretches: Iterable[Interval]) -> Iterator[Interval]:
    before = -(2**80)
    for start, end in stretches:
        yield before, start
        before = end
    yield before, 2**80


def length(rows: Iterable[Row]) -> int:
    return sum(row[1] - row[0] for row in rows)


def extent(rows: Iterable[Row]) -> Interval | None:
    remaining = iter(rows)
    if (first := next(remaining, None)) is None:
        return None
    return first[0], max(first[1], max(map(itemgetter(1), remaining), default=first[1]))


def levels(edges: Iterable[Row]) -> Iterator[tuple[int, int, int]]:
    """From sorted times at which a count goes up or down, to stretches and the count in each."""
    count, before = 0, None
    for time, change, *_ in edges:
        if before is not None and time > before:
            yield before, time, count
        count, before = count + change, time
