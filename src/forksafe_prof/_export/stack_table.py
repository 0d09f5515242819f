"""Writes a process's table of stacks.

Each process has its own, so that it holds in any file that has that process's events, however it was made.
"""

from forksafe_prof._export.shown_stacks import ShownStack
from forksafe_prof._formats.conventions import STACKS
from forksafe_prof._formats.sink import Sink, Track

_NODES_IN_AN_EVENT = 2000
_MOST_REMEMBERED_FUNCTIONS = 50_000


class StackTable:
    def __init__(self, sink: Sink, pid: int, time_ns: int) -> None:
        self._sink = sink
        self._track = Track(pid, pid)
        self._time_ns = time_ns
        self._mark = object()  # not `self`, which the stacks would keep alive
        self._unwritten: list[ShownStack] = []
        self._functions: set[int] = set()
        self.files: set[str] = set()  # those that have a line in it

    def add(self, stack: ShownStack) -> None:
        """Call `flush` before anything that refers to it is written."""
        mark, unwritten = self._mark, self._unwritten
        at = len(unwritten)
        while stack.table is not mark and stack.caller:
            stack.table = mark
            unwritten.insert(at, stack)
            stack = stack.caller

    def flush(self) -> None:
        for start in range(0, len(self._unwritten), _NODES_IN_AN_EVENT):
            self._write(self._unwritten[start : start + _NODES_IN_AN_EVENT])
        self._unwritten.clear()

    def _write(self, stacks: list[ShownStack]) -> None:
        if len(self._functions) > _MOST_REMEMBERED_FUNCTIONS:
            self._functions.clear()
        known = self._functions
        new = {s.function_number: s.functions[-1] for s in stacks if s.function_number not in known}
        known.update(new)
        self.files.update([stack.functions[-1][1] for stack in stacks if stack.line])
        args: dict[str, object] = {}
        if new:
            args["functions"] = [(number, *function) for number, function in new.items()]
        args["nodes"] = " ".join([stack.row for stack in stacks])
        self._sink.event(self._track, self._time_ns, {"ph": "M", "name": STACKS, "args": args})
