"""The spans of a process. A trace can have millions, and many reports need only their totals by name.

So they are kept in blocks, as they were read. They become rows, and are sorted, only if those are asked for.
"""

import marshal
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import add

from forksafe_prof._formats.records import Record
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.rows import Row, Rows, Store
from forksafe_prof._report.stacks import Time

_ROW_BYTES = 200  # this much of a block takes the memory of a row
_PLAIN = 2  # the version of `marshal` that does not look for repeated objects


class Spans(Rows):
    """Rows of `model.SPANS`."""

    __slots__ = ("_blocks", "_shift_ns", "_totals", "_unmade")

    def __init__(self, store: Store, shift_ns: int) -> None:
        super().__init__(store)
        self._blocks = Rows(store)
        self._shift_ns = shift_ns
        self._totals: dict[int, tuple[float, int, int]] = {}  # by name: first start, count and length
        self._unmade = 0

    def add_block(self, number: int, spans: list[Record], order: int, indexes: list[int]) -> Interval:
        """Takes spans of one name, with their places in the file from `order`. Returns their extent."""
        starts, lengths = [span.ts for span in spans], [span.dur for span in spans]
        tids = [span.tid for span in spans]
        block = marshal.dumps((indexes, tids, starts, lengths), _PLAIN)
        self._blocks.add((order, number, block), 1 + len(block) // _ROW_BYTES)
        self._unmade += len(spans)
        # They are nearly in order, and sorting is then quicker than min() and max().
        first, ends = sorted(starts)[0], list(map(add, starts, lengths))
        before, count, total_ns = self._totals.get(number, (first, 0, 0))
        self._totals[number] = min(before, first), count + len(spans), total_ns + round(1000 * sum(lengths))
        last = spans[ends.index(sorted(ends)[-1])]
        end_ns = round(1000 * last.ts) + round(1000 * last.dur)
        return round(1000 * first) + self._shift_ns, end_ns + self._shift_ns

    def each(self) -> Iterator[Row]:
        """In no order: the start, the end, the number of the name, the tid, and the place in the file."""
        for order, number, block in self._blocks:
            for index, tid, ts, dur in zip(*marshal.loads(block), strict=True):
                start = round(1000 * ts) + self._shift_ns
                yield start, start + round(1000 * dur), number, tid, order + index

    def totals(self) -> Iterator[tuple[int, int, int]]:
        for number, (_, count, total_ns) in sorted(self._totals.items(), key=lambda item: item[1][0]):
            yield number, count, total_ns

    def __len__(self) -> int:
        return super().__len__() + self._unmade

    def _sorted_held(self) -> list[Row]:
        if self._unmade:
            self._unmade = 0
            self.extend((start, end, number, str(tid)) for start, end, number, tid, _ in self.each())
        return super()._sorted_held()


def times_by_name(tables: Iterable[Iterable[Row]]) -> dict[int, Time]:
    """From the spans of some processes. `visits` counts them."""
    found: defaultdict[int, Time] = defaultdict(Time)
    for rows in tables:
        totals = rows.totals() if isinstance(rows, Spans) else ((row[2], 1, row[1] - row[0]) for row in rows)
        for number, count, total_ns in totals:
            time = found[number]
            time.wall_ns += total_ns
            time.visits += count
    return found
