"""An external merge sort, for traces whose events come in any order and may not fit in memory.

Items gather in memory. When there are too many, they are sorted and written to a file, as a *run*. Reading
merges the runs, and holds only one *chunk* of each in memory.
"""

import contextlib
import heapq
import marshal
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any, Generic, NamedTuple, TypeVar

_Sortable = TypeVar("_Sortable", bytes, tuple[Any, ...])  # what `marshal` can store, and `<` can order
_MOST_AT_ONCE = 256


class SpilledChunk(NamedTuple):
    offset: int
    size: int
    index_key: Any  # of its last item; see `SortedItems.index_key`


class SortBuffer:
    """One bound on memory and one temporary file, which any number of `SortedItems` can share.

    `capacity` and `chunk_size` are in the unit of the sizes that `SortedItems.add` is given.
    `open_file` is called only if the items outgrow the capacity.
    """

    def __init__(self, open_file: Callable[[], IO[bytes]], capacity: int, chunk_size: int) -> None:
        self.room = self._capacity = capacity
        self.holders: list[SortedItems[Any]] = []  # those that have items in memory
        self.on_work: Callable[[], object] = lambda: None  # called often during any long pass
        self._open_file = open_file
        self._chunk_size = chunk_size
        self._file: IO[bytes] | None = None
        self._written = 0

    def spill(self) -> None:
        """Moves every item that is in memory to the file."""
        holders, used = self.holders, self._capacity - self.room
        self.holders, self.room = [], self._capacity
        items_per_chunk = max(sum(len(holder.held) for holder in holders) * self._chunk_size // used, 1)
        for holder in holders:
            holder.spill(items_per_chunk)
        if self._file:
            self._file.flush()

    def write(self, items: list[Any]) -> tuple[int, int]:
        """Returns their offset and size in the file."""
        self._file = self._file or self._open_file()
        offset, size = self._written, self._file.write(marshal.dumps(items))
        self._written += size
        return offset, size

    def read(self, run: list[SpilledChunk]) -> Iterator[Any]:
        return chain.from_iterable(map(self._load, run))

    def _load(self, chunk: SpilledChunk) -> Any:
        assert self._file
        self.on_work()
        return marshal.loads(os.pread(self._file.fileno(), chunk.size, chunk.offset))

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # on a full disk; `spill` has raised that error already
                self._file.close()


class SortedItems(Generic[_Sortable]):
    """Takes items in any order, and yields them sorted, any number of times."""

    __slots__ = ("_buffer", "_last_spilled", "_runs", "_sorted_count", "_spilled_count", "held")

    def __init__(self, buffer: SortBuffer, items: Iterable[_Sortable] = ()) -> None:
        self.held: list[_Sortable] = []  # in memory
        self._buffer = buffer
        self._runs: list[list[SpilledChunk]] = []
        self._last_spilled: _Sortable | None = None
        self._spilled_count = 0
        self._sorted_count = 0  # the length at which `held` was last sorted
        if items != ():
            self.extend(items)

    def add(self, item: _Sortable, size: int = 1) -> None:
        buffer = self._buffer
        if not self.held:
            buffer.holders.append(self)
        self.held.append(item)
        buffer.room -= size
        if buffer.room <= 0:
            buffer.spill()

    def extend(self, items: Iterable[_Sortable]) -> None:
        """Each has the size 1."""
        buffer, remaining = self._buffer, iter(items)
        # They are gathered first, since making them may add to others, and so cause a spill.
        while some := list(islice(remaining, min(buffer.room, _MOST_AT_ONCE))):
            if not self.held:
                buffer.holders.append(self)
            self.held += some
            buffer.room -= len(some)
            if buffer.room <= 0:
                buffer.spill()

    def index_key(self, item: _Sortable) -> Any:
        """What stays in memory of each chunk's last item, so that a subclass can skip chunks unread."""
        return None

    def spill(self, items_per_chunk: int) -> None:
        # A copy is sorted, since a pass that is under way may be reading the list.
        items, self.held = sorted(self.held), []
        # Items that arrive in order only make the last run longer, which keeps the merge small.
        if self._last_spilled is None or items[0] < self._last_spilled:
            self._runs.append([])
        for start in range(0, len(items), items_per_chunk):
            chunk = items[start : start + items_per_chunk]
            self._runs[-1].append(SpilledChunk(*self._buffer.write(chunk), self.index_key(chunk[-1])))
        self._last_spilled = items[-1]
        self._spilled_count += len(items)

    def _sorted_held(self) -> list[_Sortable]:
        self._buffer.on_work()
        if self._sorted_count != len(self):
            self.held.sort()
            self._sorted_count = len(self)
        return self.held

    def __len__(self) -> int:
        return self._spilled_count + len(self.held)

    def __iter__(self) -> Iterator[_Sortable]:
        held = self._sorted_held()
        if not self._runs:
            return iter(held)
        # The runs are copied. A spill during this pass appends `held` to one, which would yield it twice.
        runs = [self._buffer.read(run.copy()) for run in self._runs]
        if len(runs) == 1 and not (held and self._last_spilled is not None and held[0] < self._last_spilled):
            return chain(runs[0], held)
        return heapq.merge(*runs, held)
