"""What each thread did, stretch by stretch, from a trace that has lines and states."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from forksafe_prof._report.frames import at_lines
from forksafe_prof._report.rows import Row, Rows
from forksafe_prof._report.stacks import Stacks

_DEEPEST = 4096  # more than any stack that we write
_MOST_CACHED_CHARACTERS = 5_000_000
_ENTRY_CHARACTERS = 200  # the memory that an entry of the cache takes, besides its text


class StatePlacer:
    """Finds the stack of each state: once by functions, and once by the lines that were running in them."""

    def __init__(self, stacks: Stacks, line_stacks: Stacks) -> None:
        self._stacks = stacks
        self._line_stacks = line_stacks
        self._known: dict[tuple[int, str], int] = {}
        self._room = _MOST_CACHED_CHARACTERS

    def place(self, slices: Iterable[Row], states: Iterable[Row]) -> Iterator[Row]:
        """Yields rows of `Thread.states`.

        `slices` are as for `Stacks.flatten`. A state is its start, end and CPU time, the lines of the frames
        around it, and the last five columns of the result.
        """
        nest: list[tuple[int, int, int]] = []  # end, stack and function
        remaining, call = iter(slices), self._stacks.call
        following = next(remaining, None)
        for start, end, cpu_ns, lines, *rest in states:
            while following and following[0] <= start:
                while nest and nest[-1][0] <= following[0]:
                    nest.pop()
                if len(nest) < _DEEPEST:
                    nest.append((-following[1], call(nest[-1][1] if nest else 0, following[3]), following[3]))
                following = next(remaining, None)
            while nest and nest[-1][0] <= start:
                nest.pop()
            if nest:
                yield start, end, nest[-1][1], cpu_ns, self._line_stack(nest, lines), *rest

    def _line_stack(self, nest: list[tuple[int, int, int]], lines: str) -> int:
        if not lines:
            return 0
        key = nest[-1][1], lines
        if (found := self._known.get(key)) is None:
            if self._room < 0:
                self._known, self._room = {}, _MOST_CACHED_CHARACTERS
            self._room -= len(lines) + _ENTRY_CHARACTERS
            functions = self._stacks.functions
            try:
                frames = [
                    (functions[row[2]], int(line)) for row, line in zip(nest, lines.split(), strict=True)
                ]
            except ValueError:
                frames = []
            found = self._known[key] = self._line_stacks.stack_of(at_lines(frames)).number
        return found


def apart(states: Rows) -> Rows:
    """Ours never overlap, but an edited file's may. Each is then cut to begin where the one before ends."""

    def cut() -> Iterator[Row]:
        now = None
        for start, end, stack, cpu_ns, *rest in states:
            if (start := start if now is None else max(start, now)) < end:
                now = end
                yield start, end, stack, min(cpu_ns, end - start), *rest

    overlap = any(one[1] > following[0] for one, following in pairwise(states))
    return Rows(states.store, cut()) if overlap else states


def segments_of(states: Iterable[Row]) -> Iterator[Row]:
    """Rows of `Thread.segments`: each is a run of states with one stack."""
    start = end = stack = cpu_ns = None
    for row in states:
        if end == row[0] and stack == row[2]:
            end = row[1]
            cpu_ns += row[3]
            continue
        if end is not None:
            yield start, end, stack, cpu_ns
        start, end, stack, cpu_ns = row[:4]
    if end is not None:
        yield start, end, stack, cpu_ns
