"""Reads the tables of stacks in a trace of ours. Each pid has its own, and docs/formats.md describes them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from forksafe_prof._report.frames import Function, at_lines
from forksafe_prof._report.rows import Row
from forksafe_prof._report.stacks import Stacks
from forksafe_prof._spool.sample import WAITS

_MOST_SHARED = 500_000
LONGEST_US = 10**15


class UnusableTableError(Exception):
    """An edit has damaged a table, or moved it behind its first use. The slices still hold the stacks."""


class Node(NamedTuple):
    stack: int
    lines: int  # a number in `Job.line_stacks`, or 0 if no line is known
    # The stack by lines, known or not, and how its innermost frame came about.
    by_lines: int
    caller_by_lines: int
    innermost: Function | None


_EMPTY = Node(0, 0, 0, 0, None)


class Nodes:
    """The nodes of all tables. Workers have most in common, so each is worked out only once."""

    def __init__(self, stacks: Stacks, line_stacks: Stacks) -> None:
        self.stacks = stacks
        self._line_stacks = line_stacks
        # By the parent's id(), the function and the line. The parent is kept too, so its id stays its own.
        self.known: dict[tuple[int, int, int], tuple[Node, Node]] = {}

    def make(self, parent: Node, number: int, line: int) -> Node:
        function, by_lines = self.stacks.functions[number], self._line_stacks
        before = [(parent.innermost, parent.innermost.line)] if parent.innermost else []
        *callers, innermost = at_lines([*before, (function, line)])
        caller = parent.by_lines if callers else parent.caller_by_lines
        called = by_lines.call(caller, by_lines.number_of(*innermost))
        lines = called if line or parent.lines else 0
        node = Node(self.stacks.call(parent.stack, number), lines, called, caller, innermost)
        if len(self.known) >= _MOST_SHARED:
            self.known.clear()
        self.known[id(parent), number, line] = node, parent
        return node


class StackTable:
    __slots__ = ("_functions", "_shared", "nodes")

    def __init__(self, shared: Nodes) -> None:
        self.nodes = {0: _EMPTY}
        self._shared = shared
        self._functions: dict[int, int] = {}

    def define(self, args: dict[str, Any]) -> None:
        """Takes the arguments of a `stacks` event."""
        nodes, functions, shared, known = self.nodes, self._functions, self._shared, self._shared.known
        try:
            for number, name, file, line in args.get("functions", ()):
                functions[int(number)] = shared.stacks.number_of(str(name), str(file), int(line))
            for number, above, function, line in _rows_of(args["nodes"], 4):
                parent, function = nodes[above], functions[function]
                found = known.get((id(parent), function, line))
                nodes[number] = found[0] if found else shared.make(parent, function, line)
        except (LookupError, TypeError, ValueError, OverflowError):
            raise UnusableTableError from None

    def totals(self, args: dict[str, Any]) -> list[Row]:
        """From the arguments of a `sample_totals` event, to rows of `Totals`."""
        try:
            rows = list(_rows_of(args["rows"], 5))
            if "-" in args["rows"] or max(map(max, rows), default=0) > LONGEST_US:
                raise ValueError
            return [
                (*self.nodes[node][:2], WAITS[wait], 1000 * wall, 1000 * min(cpu, wall), 1000 * native)
                for node, wait, wall, cpu, native in rows
            ]
        except (LookupError, TypeError, ValueError):
            raise UnusableTableError from None


def _rows_of(text: str, width: int) -> Iterator[tuple[int, ...]]:
    return zip(*[map(int, str.split(text))] * width, strict=True)
