"""Sorted lists that share one bound on memory. A trace's events come in any order, and may not fit."""

import heapq
import marshal
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from forksafe_prof._errors import FsprofError, describe

Row = tuple[Any, ...]
_Run = list[tuple[int, int]]  # the offset and size of each chunk in the file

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

    def write(self, chunk: list[Row]) -> tuple[int, int]:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - see close()
            place = self._file.tell(), self._file.write(marshal.dumps(chunk))
            self._file.flush()
        except OSError as error:
            raise FsprofError(
                f"cannot sort this large trace in a temporary file: {describe(error)}. "
                "Set TMPDIR to a folder with room for the size of its JSON"
            ) from None
        return place

    def read(self, run: _Run) -> Iterator[Row]:
        for offset, size in run:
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

    __slots__ = ("_held", "_last", "_runs", "_spilled", "_store")

    def __init__(self, store: Store) -> None:
        self._store = store
        self._held: list[Row] = []
        self._runs: list[_Run] = []
        self._last: Row = ()
        self._spilled = 0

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

    def __len__(self) -> int:
        return self._spilled + len(self._held)

    def __iter__(self) -> Iterator[Row]:
        self._store.on_work()
        self._held.sort()
        if not self._runs:
            return iter(self._held)
        # Copies, since a spill during this pass adds the held rows to a run.
        return heapq.merge(*(self._store.read(run.copy()) for run in self._runs), self._held)
