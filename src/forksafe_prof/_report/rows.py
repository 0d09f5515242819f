"""The report's tables of tuples. They are sorted, and go to a temporary file when the trace is large."""

import heapq
import tempfile
from bisect import bisect_left
from collections.abc import Iterator
from operator import attrgetter, itemgetter
from typing import Any

from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._formats.sorting import SortBuffer, SortedItems

Row = tuple[Any, ...]

HELD_ROWS = 200_000
_CHUNK_ROWS = 500


class Store(SortBuffer):
    """Holds the rows of one job: `held_rows` of them in memory, and the rest in TMPDIR."""

    def __init__(self, held_rows: int = HELD_ROWS) -> None:
        super().__init__(tempfile.TemporaryFile, held_rows, _CHUNK_ROWS)
        self.room_for_profiles = held_rows  # how many more stacks the threads' own profiles may keep

    def spill(self) -> None:
        try:
            super().spill()
        except OSError as error:
            raise FsprofError(
                f"cannot sort this large trace in a temporary file: {describe(error)}. "
                "Set TMPDIR to a folder with room for the size of its JSON"
            ) from None


class Rows(SortedItems[Row]):
    __slots__ = ()

    @property
    def store(self) -> Store:
        assert isinstance(self._buffer, Store)
        return self._buffer

    def index_key(self, item: Row) -> Any:
        return item[1]

    def since(self, time_ns: int) -> Iterator[Row]:
        """Skips most rows that end before then. Rows must begin with a start and an end, and not overlap."""
        held = self._sorted_held()
        later = map(held.__getitem__, range(bisect_left(held, time_ns, key=itemgetter(1)), len(held)))
        runs = (run[bisect_left(run, time_ns, key=attrgetter("index_key")) :] for run in self._runs)
        return heapq.merge(*map(self._buffer.read, runs), later)
