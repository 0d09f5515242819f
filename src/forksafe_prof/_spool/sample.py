"""What a worker's sample records mean, whichever version of the spool holds them."""

from collections.abc import Iterable
from typing import NamedTuple

RUNNING = "running"
WAITS = ("core", "gil", "lock", "pipe", "socket", "disk", "child", "sleep", "other")

_MOST_DEPTH = 4096
_MOST_SHARED_STACKS = 100_000

Function = tuple[str, str, int]  # name, file and first line


class SampledFrame(NamedTuple):
    name: str
    file: str
    first_line: int
    line: int = 0  # the one that was running; 0 if it is not known


class SampledStack:
    """A frame under its callers. With no function, it stands for `line` frames that were left out."""

    __slots__ = ("caller", "depth", "function", "line")

    def __init__(self, caller: "SampledStack | None", function: Function | None, line: int) -> None:
        self.caller, self.function, self.line = caller, function, line
        self.depth: int = caller.depth + 1 if caller else 0

    def path(self) -> list["SampledStack"]:
        """From its outermost frame to itself."""
        found, stack = [], self
        while stack.caller:
            found.append(stack)
            stack = stack.caller
        return found[::-1]


NO_STACK = SampledStack(None, None, 0)


class StackTree(dict[tuple[SampledStack, Function | None, int], SampledStack]):
    """Makes equal stacks one object, in any number of workers, so that work on a stack is done once.

    It forgets them when it is full. So stacks that are not the same object may still be equal.
    """

    def __missing__(self, key: tuple[SampledStack, Function | None, int]) -> SampledStack:
        if key[0].depth >= _MOST_DEPTH:
            raise ValueError("a stack is deeper than any that is recorded")
        if len(self) >= _MOST_SHARED_STACKS:
            self.clear()
        stack = self[key] = SampledStack(*key)
        return stack

    def stack_of(self, frames: Iterable[tuple[Function | None, int]]) -> SampledStack:
        stack = NO_STACK
        for function, line in frames:
            stack = self[stack, function, line]
        return stack


class Sample(NamedTuple):
    """One thread, over a stretch of time. A thread's samples come in order and do not overlap."""

    tid: int
    since_ns: int
    until_ns: int
    stack: SampledStack  # empty for a native thread
    running_ns: int  # of the stretch; the rest of it was spent in `wait`
    wait: str = "other"  # one of WAITS
    subject: str = ""  # which lock, pipe, socket or child, or who held the GIL, in words; empty if unknown
    holds_gil: bool = False
    is_native: bool = False  # it is not a thread of Python's
    native_ns: int = 0  # the CPU time of the native threads that worked for this Python thread meanwhile
    is_torn: bool = False  # its outer frames may be missing or wrong
    tasks: int = 0  # roughly how many unfinished tasks or greenlets its event loop has; 0 if unknown
    has_woken: bool = False  # it ran at about `since_ns`, though it was found blocked

    @property
    def frames(self) -> tuple[SampledFrame, ...]:
        """Outermost first."""
        return tuple(SampledFrame(*node.function, node.line) for node in self.stack.path() if node.function)

    @property
    def cut(self) -> int:
        """This many frames are left out before `frames[cut_at]`."""
        return sum(node.line for node in self.stack.path() if not node.function)

    @property
    def cut_at(self) -> int:
        return next((at for at, node in enumerate(self.stack.path()) if not node.function), 0)


class Coarse(NamedTuple):
    """A stretch in which a thread has one sample for each period. Totals hold all that it had before."""

    since_ns: int
    until_ns: int
    period_ns: int


# Of a thread in a coarse stretch: a stack, the index of a wait, a state's flags; wall, CPU and native time.
Total = tuple[SampledStack, int, int, int, int, int]
