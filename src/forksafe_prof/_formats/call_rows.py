"""Writes the packed rows that `Sink.calls` takes.

Nearly all are *plain*: whole calls inside the window, which C formats in bulk. The few that were cut short or
that reach the window's edge need extra arguments, so they go through `Sink.slice` one by one.
"""

from collections.abc import Callable, Iterator

from forksafe_prof._base.errors import FormatError
from forksafe_prof._formats.conventions import BEGAN_EARLIER, UNFINISHED
from forksafe_prof._formats.sink import CALL, CallRows, Functions, Sink, Track
from forksafe_prof._native import core

CATEGORY = "python_function"

_NEVER_NS = 2**63 - 1
_SIFTED_AT_ONCE = CALL.size << 15
_LISTS_REMEMBERED = 8
_MARKS = {1: BEGAN_EARLIER, 2: UNFINISHED}

# (rows, offset, encoded functions, encoded track, zero_ns) -> (a block of events, the next offset)
_BulkFormatter = Callable[[bytes, int, list[bytes], bytes, int], tuple[bytes, int]]


def arguments(file: str, line: int) -> dict[str, object]:
    return {"file": file, "line": line} if file else {}


def plain_rows(
    sink: Sink,
    track: Track,
    functions: Functions,
    rows: CallRows,
    start_ns: int = -1,
    end_ns: int = _NEVER_NS,
) -> Iterator[bytes]:
    """Yields the unflagged rows strictly within the times. Others that touch them go to `sink.slice`."""
    view, damaged = memoryview(rows).cast("B"), 0
    for offset in range(0, len(view), _SIFTED_AT_ONCE):
        part = view[offset : offset + _SIFTED_AT_ONCE]
        plain, others = core.sift_calls(part, len(functions), start_ns, end_ns)
        if plain:
            yield plain
        for first_ns, last_ns, index, flags in CALL.iter_unpack(others):
            if index >= len(functions) or not first_ns <= last_ns <= _NEVER_NS:
                damaged += 1
                continue
            name, file, line = functions[index]
            marks = {mark: True for flag, mark in _MARKS.items() if flags & flag}
            sink.slice(track, CATEGORY, name, first_ns, last_ns, arguments(file, line) | marks)
    if damaged:
        raise FormatError(f"{damaged} calls have no function, or end before they begin")


class CallEncoder:
    """For one trace file. `encode` gives the part of an event that all calls of a function share."""

    def __init__(
        self, encode: Callable[[str, dict[str, object]], bytes], format: _BulkFormatter, zero_ns: int
    ) -> None:
        self._encode = encode
        self._format = format
        self._zero_ns = zero_ns
        # By the id() of a list of functions, least recently used first. The entry keeps the list alive, so
        # that no other list can get that id.
        self._known: dict[int, tuple[Functions, list[bytes]]] = {}

    def blocks(self, track: bytes, functions: Functions, rows: bytes) -> Iterator[bytes]:
        known = self._known[id(functions)] = self._known.pop(id(functions), (functions, []))
        if len(self._known) > _LISTS_REMEMBERED:
            del self._known[next(iter(self._known))]
        encoded = known[1]
        encoded += [
            self._encode(name, arguments(file, line)) for name, file, line in functions[len(encoded) :]
        ]
        offset = 0
        while offset < len(rows):
            block, offset = self._format(rows, offset, encoded, track, self._zero_ns)
            yield block
