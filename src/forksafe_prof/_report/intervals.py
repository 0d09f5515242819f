"""Set operations on time, as streams of (start, end) that are sorted and do not overlap."""

import heapq
from collections.abc import Iterable, Iterator

from forksafe_prof._report.rows import Row

Interval = tuple[int, int]


def union(*sources: Iterable[Row]) -> Iterator[Interval]:
    """Each source is sorted by start, and its rows begin with a start and an end. They may overlap."""
    current: list[int] = []
    for row in heapq.merge(*sources) if len(sources) != 1 else sources[0]:
        if current and row[0] <= current[1]:
            current[1] = max(current[1], row[1])
            continue
        if current:
            yield current[0], current[1]
        current = [row[0], row[1]]
    if current:
        yield current[0], current[1]


def pieces(rows: Iterable[Row], windows: Iterable[Interval]) -> Iterator[tuple[int, int, Row]]:
    """The parts of rows that lie in the windows, each with its row. The rows must not overlap."""
    remaining = iter(windows)
    window = next(remaining, None)
    for row in rows:
        while window and window[0] < row[1]:
            start, end = max(row[0], window[0]), min(row[1], window[1])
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
    found = None
    for row in rows:
        found = (found[0], max(found[1], row[1])) if found else (row[0], row[1])
    return found


def levels(edges: Iterable[Row]) -> Iterator[tuple[int, int, int]]:
    """From sorted times at which a count goes up or down, to stretches and the count in each."""
    count, before = 0, None
    for time, change, *_ in edges:
        if before is not None and time > before:
            yield before, time, count
        count, before = count + change, time
