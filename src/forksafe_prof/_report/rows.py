"""Sorted lists that share one bound on memory. A trace's events come in any order, and may not fit."""

import heapq
import marshal
import os
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import IO, Any

from forksafe_prof._base.errors import FsprofError, describe

Row = tuple[Any, ...]
_Run = list[
    tuple[int, int, Any]
]  # of each chunk: its offset and size in the file, and where its last row ends

HELD_ROWS = 200_000
_CHUNK_ROWS = 500  # a merge holds one chunk of each run


class Store:
    """Moves all rows to an unnamed temporary file whenever there are too many. A small trace needs none."""

    def __init__(self, held_rows: int = HELD_ROWS) -> None:
        self.room = self._held_rows = held_rows
        self.holders: list[Rows] = []
        self.on_work: Callable[[], object] = lambda: None  # called often during any long pass
        self._file: IO[bytes] | None = None

    def spill(self) -> None:
        holders, self.holders, self.room = self.holders, [], self._held_rows
        for rows in holders:
            rows.spill()

    def write(self, chunk: list[Row]) -> tuple[int, int, Any]:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - see close()
            place = self._file.tell(), self._file.write(marshal.dumps(chunk)), chunk[-1][1]
            self._file.flush()
        except OSError as error:
            raise FsprofError(
                f"cannot sort this large trace in a temporary file: {describe(error)}. "
                "Set TMPDIR to a folder with room for the size of its JSON"
            ) from None
        return place

    def read(self, run: _Run) -> Iterator[Row]:
        for offset, size, _ in run:
            assert self._file
            self.on_work()
            yield from marshal.loads(os.pread(self._file.fileno(), size, offset))

    def close(self) -> None:
        try:
            if self._file:
                self._file.close()
        except OSError:
            pass  # write() has said why


class Rows:
    """Yields its rows in sorted order, any number of times."""

    __slots__ = ("_held", "_last", "_runs", "_sorted_at", "_spilled", "_store")

    def __init__(self, store: Store, rows: Iterable[Row] = ()) -> None:
        self._store = store
        self._held: list[Row] = []
        self._runs: list[_Run] = []
        self._last: Row = ()
        self._spilled = self._sorted_at = 0
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        store = self._store
        if not self._held:
            store.holders.append(self)
        self._held.append(row)
        store.room -= 1
        if store.room <= 0:
            store.spill()

    def spill(self) -> None:
        held, self._held = sorted(self._held), []
        if not self._runs or held[0] < self._last:
            self._runs.append([])
        for start in range(0, len(held), _CHUNK_ROWS):
            self._runs[-1].append(self._store.write(held[start : start + _CHUNK_ROWS]))
        self._last = held[-1]
        self._spilled += len(held)

    def _sorted(self) -> list[Row]:
        self._store.on_work()
        if self._sorted_at != len(self):
            self._held.sort()
            self._sorted_at = len(self)
        return self._held

    def since(self, time_ns: int) -> Iterator[Row]:
        """Skips most rows that end before then. Only for rows that begin with times, and do not overlap."""
        held = self._sorted()
        later = map(held.__getitem__, range(bisect_left(held, time_ns, key=itemgetter(1)), len(held)))
        runs = (run[bisect_left(run, time_ns, key=itemgetter(2)) :] for run in self._runs)
        return heapq.merge(*map(self._store.read, runs), later)

    def __len__(self) -> int:
        return self._spilled + len(self._held)

    def __iter__(self) -> Iterator[Row]:
        held = self._sorted()
        if not self._runs:
            return iter(held)
        # Copies, since a spill during this pass adds the held rows to a run.
        return heapq.merge(*(self._store.read(run.copy()) for run in self._runs), held)
