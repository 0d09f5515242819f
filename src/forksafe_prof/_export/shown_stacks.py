"""Stacks as a trace shows them. Each is worked out once, from its caller's, for all workers."""

import os
from itertools import count

from forksafe_prof._export import shell
from forksafe_prof._export.cells import CellNames
from forksafe_prof._formats.conventions import TORN_STACK
from forksafe_prof._spool.sample import NO_STACK, Function, SampledFrame, SampledStack, StackTree

_IMPORTLIB = "<frozen importlib."
_TORN = (TORN_STACK, "", 0)
_MOST_BYTES = 64_000_000
_STACK_BYTES, _FRAME_BYTES, _ENTRY_BYTES = 500, 12, 150


class ShownStack:
    """The empty ones differ in what they pass on to their callees. They have the number 0."""

    __slots__ = (
        "caller",
        "function_number",
        "functions",
        "has_cut",
        "has_lines",
        "is_importing",
        "is_service",
        "kernel_tasks",
        "line",
        "lines",
        "number",
        "row",
        "table",
    )

    def __init__(self, caller: "ShownStack | None" = None) -> None:
        self.caller = caller
        self.number = self.function_number = 0  # in the trace's tables
        self.row = ""  # of its node there
        self.table: object = None  # the latest that has it
        self.functions: tuple[Function, ...] = ()  # outermost first
        self.line = 0  # of the innermost
        self.lines = ""  # of all
        self.has_lines: bool = bool(caller and caller.has_lines)  # any is known
        self.has_cut: bool = bool(caller and caller.has_cut)
        self.is_importing: bool = bool(caller and caller.is_importing)
        # These two are as in `shell.UsersPart`.
        self.kernel_tasks: int = caller.kernel_tasks if caller else 0
        self.is_service: bool = bool(caller and caller.is_service)


class ShownStacks:
    """It forgets all when it is full, so equal stacks may be two objects. No number is used twice."""

    def __init__(self) -> None:
        self.tree = StackTree()
        self.cells = CellNames()
        self._own_prefix = ""
        self._numbers = count(1)
        self._function_numbers = count(1)
        self._forget()

    def _forget(self) -> None:
        self._room = _MOST_BYTES
        self._roots: dict[tuple[int, bool], ShownStack] = {}
        self._callees: dict[tuple[ShownStack, Function, int], ShownStack] = {}
        self._functions: dict[Function, tuple[Function, int] | None] = {}  # as shown, with its number
        self._of_shells: dict[tuple[SampledStack, bool], ShownStack] = {}
        self._whole: dict[SampledStack, ShownStack] = {}
        self._torn: dict[SampledStack, ShownStack] = {}

    def hide(self, own_folder: str) -> None:
        """Time in our own frames goes to their caller."""
        if own_folder and own_folder + os.sep != self._own_prefix:
            self._own_prefix = own_folder + os.sep
            self._forget()

    def of(self, stack: SampledStack, is_torn: bool) -> ShownStack:
        return (self._torn if is_torn else self._whole).get(stack) or self._work_out(stack, is_torn)

    def _work_out(self, stack: SampledStack, is_torn: bool) -> ShownStack:
        if shown := self._of_shells.get((stack, is_torn)):
            return shown
        if self._room < 0:
            self._forget()
        # A shell's stacks are kept apart, since what is shown of one does not follow from its caller's.
        known = self._torn if is_torn else self._whole
        unknown, node = [], stack
        while node.caller and node not in known:
            if node.function and shell.is_shell(node.function[0], node.function[1]):
                return self._of_shell(stack, is_torn)
            unknown.append(node)
            node = node.caller
        shown = known.get(node) or known.setdefault(NO_STACK, self._root(0, False, is_torn))
        self._room -= _ENTRY_BYTES * len(unknown)
        for node in reversed(unknown):
            function = node.function
            shown = known[node] = (
                self._call(shown, function, node.line) if function else self._cut(shown, node)
            )
        return shown

    def _of_shell(self, stack: SampledStack, is_torn: bool) -> ShownStack:
        path = stack.path()
        cuts = {_cut_function(node): node for node in path if not node.function}
        part = shell.users_part([_frame_of(node) for node in path])
        shown = self._root(part.kernel_tasks, part.is_service, is_torn)
        for frame in part.frames:
            cut = cuts.get(frame[:3])
            shown = self._cut(shown, cut) if cut else self._call(shown, frame[:3], frame.line)
        self._room -= _ENTRY_BYTES
        self._of_shells[stack, is_torn] = shown
        return shown

    def _root(self, kernel_tasks: int, is_service: bool, is_torn: bool) -> ShownStack:
        root = self._roots.setdefault((kernel_tasks, is_service), ShownStack())
        root.kernel_tasks, root.is_service = kernel_tasks, is_service
        return self._call(root, _TORN, 0) if is_torn else root

    def _cut(self, caller: ShownStack, node: SampledStack) -> ShownStack:
        stack = self._call(caller, _cut_function(node), 0)
        stack.has_cut = True
        return stack

    def _call(self, caller: ShownStack, function: Function, line: int) -> ShownStack:
        if stack := self._callees.get((caller, function, line)):
            return stack
        if function not in self._functions:
            self._functions[function] = self._shown_function(*function)
        if not (shown := self._functions[function]):
            return caller
        # Each import goes through half a dozen frames of importlib. The first stands for them all.
        is_importlib = function[1].startswith(_IMPORTLIB)
        if is_importlib and caller.number and caller.functions[-1][1].startswith(_IMPORTLIB):
            return caller
        stack = self._callees[caller, function, line] = ShownStack(caller)
        stack.number, stack.function_number = next(self._numbers), shown[1]
        stack.row = f"{stack.number} {caller.number} {shown[1]} {line}"
        stack.functions = (*caller.functions, shown[0])
        stack.line, stack.lines = line, f"{caller.lines} {line}" if caller.number else str(line)
        stack.is_importing |= is_importlib
        stack.has_lines |= line != 0
        self._room -= _STACK_BYTES + _FRAME_BYTES * len(stack.functions)
        return stack

    def _shown_function(self, name: str, file: str, line: int) -> tuple[Function, int] | None:
        self._room -= 2 * _ENTRY_BYTES + len(name) + len(file)
        if self._own_prefix and file.startswith(self._own_prefix):
            return None
        return (name, self.cells.name_of(file), line), next(self._function_numbers)


def _cut_function(node: SampledStack) -> Function:
    return f"({node.line:,} frames cut)", "", 0


def _frame_of(node: SampledStack) -> SampledFrame:
    return SampledFrame(*node.function, node.line) if node.function else SampledFrame(*_cut_function(node))
