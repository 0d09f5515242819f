"""Sorts more byte strings than memory holds."""

import contextlib
import heapq
import io
import marshal
import os
from collections.abc import Iterator

from forksafe_prof._base.output import temporary_beside

_RUN_BYTES = 16_000_000  # sorting one holds the GIL, which may be the host's
_CHUNK_BYTES = 64_000  # of each run, in memory during the merge
_OVERHEAD_BYTES = 48


class Sorter:
    """Spills beside `path`, which has room for a trace; /tmp is often memory. The spill file has no name."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._items: list[bytes] = []
        self._size = 0
        self._file: io.BufferedRandom | None = None
        self._runs: list[list[tuple[int, int]]] = []  # the offset and size of each chunk

    def add(self, item: bytes) -> None:
        self._items.append(item)
        self._size += len(item) + _OVERHEAD_BYTES
        if self._size > _RUN_BYTES:
            self._spill()

    def _spill(self) -> None:
        if not self._file:
            name = temporary_beside(os.path.realpath(self._path))
            self._file = open(name, "x+b")  # noqa: SIM115 - until `close`
            os.unlink(name)
        items, file = self._items, self._file
        items.sort()
        step = len(items) * _CHUNK_BYTES // self._size + 1
        chunks = (marshal.dumps(items[at : at + step], 2) for at in range(0, len(items), step))
        self._runs.append([(file.tell(), file.write(chunk)) for chunk in chunks])
        self._items, self._size = [], 0

    def _read(self, run: list[tuple[int, int]]) -> Iterator[bytes]:
        assert self._file
        for offset, size in run:
            self._file.seek(offset)
            yield from marshal.loads(self._file.read(size))

    def in_order(self) -> Iterator[bytes]:
        self._items.sort()
        return heapq.merge(self._items, *map(self._read, self._runs))

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # what a full disk kept in the buffer is not wanted now
                self._file.close()
