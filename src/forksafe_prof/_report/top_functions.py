"""Each process's top functions, for the table at the end of a capture.

They are the report's self times (`Profile.by_self`), ranked by CPU time. The samples come from the export as
it writes them, because reading a large trace back would take several times as long as writing it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from forksafe_prof._export.shown_stacks import ShownStack
from forksafe_prof._report.frames import NATIVE_THREADS, Function, at_lines
from forksafe_prof._report.stacks import Stacks, Time, native_left_over

_MOST_FUNCTIONS = 3
_INLINE_FRAMES = 4  # the most comprehensions that are looked for inside one another
_MOST_HELD_STACKS = 30_000
_MOST_KNOWN_PLACES = 200_000
_MOST_STACKS = 50_000  # so few that `Stacks` never fills up

_Frame = tuple[tuple[str, str, int], str]  # a function, and its current line
_HeldStacks = list[tuple[ShownStack, list[int]]]


class TopFunction(NamedTuple):
    function: Function
    time: Time
    # Where most of its CPU time was: a line of its own or, for a library's, the user's line that called it.
    hot_place: Function | None = None


class ProcessTop(NamedTuple):
    busiest: Sequence[TopFunction] = ()  # over all threads; most CPU time first
    usual_place: Function | None = None  # where the main thread spent longest, running or not


class TopFunctions:
    """Pass it to the export as its `SampleListener`."""

    def __init__(self) -> None:
        self.by_pid: dict[int, ProcessTop] = {}
        # Wall, CPU and native time, and the main thread's wall time. The other tables are filled from this.
        self._by_stack: dict[ShownStack, list[int]] = {}
        self._times: defaultdict[Function, Time] = defaultdict(Time)
        self._lines: defaultdict[Function, Counter[Function]] = defaultdict(Counter)
        self._main_thread: Counter[Function] = Counter()
        self._native_ns = 0
        self._places = _Places()

    def add_time(self, stack: ShownStack, wall_ns: int, cpu_ns: int, native_ns: int, is_main: bool) -> None:
        if sums := self._by_stack.get(stack):
            sums[0] += wall_ns
            sums[1] += cpu_ns
            sums[2] += native_ns
            sums[3] += wall_ns * is_main
        elif not stack.number:
            self._native_ns += cpu_ns
        else:
            self._by_stack[stack] = [wall_ns, cpu_ns, native_ns, wall_ns * is_main]
            if len(self._by_stack) >= _MOST_HELD_STACKS:
                for function, stacks in self._add_up().items():
                    self._add_lines(function, stacks)

    def end_process(self, pid: int) -> None:
        stacks = self._add_up()
        times = dict(self._times)
        if left_over := native_left_over(self._native_ns, times.values()):
            times[NATIVE_THREADS] = left_over
        ranked = sorted(times.items(), key=lambda item: (-item[1].all_cpu_ns, -item[1].wall_ns, item[0]))
        busiest = []
        for function, time in ranked[:_MOST_FUNCTIONS]:
            self._add_lines(function, stacks[function])  # only for these, since that is the slow part
            busiest.append(TopFunction(function, time, _largest(self._lines[function])))
        self.by_pid[pid] = ProcessTop(busiest, _largest(self._main_thread))
        for table in (self._times, self._lines, self._main_thread):
            table.clear()
        self._native_ns = 0

    def _add_up(self) -> defaultdict[Function, _HeldStacks]:
        """Moves the time of the held stacks to their functions, and returns them by function."""
        held, self._by_stack = self._by_stack, {}
        by_function: defaultdict[Function, _HeldStacks] = defaultdict(list)
        for item in held.items():
            by_function[self._places.function_of(item[0])].append(item)
        for function, stacks in by_function.items():
            wall_ns, cpu_ns, native_ns, main_ns = map(sum, zip(*(sums for _, sums in stacks), strict=True))
            self._times[function].add(Time(wall_ns, cpu_ns, native_ns=native_ns))
            if main_ns:
                self._main_thread[function] += main_ns
        return by_function

    def _add_lines(self, function: Function, stacks: _HeldStacks) -> None:
        for stack, (_, cpu_ns, native_ns, _) in stacks:
            if (line := self._places.line_of(stack)).line:
                self._lines[function][line] += cpu_ns + native_ns


def _largest(counts: Counter[Function]) -> Function | None:
    return max(counts, key=counts.__getitem__, default=None)


class _Places:
    """Reads samples' stacks as the report does, but only the frames that decide. The rest would be slow."""

    def __init__(self) -> None:
        self._stacks = Stacks()
        # By the stack's number, which is never used again.
        self._functions: dict[int, Function] = {}
        self._lines: dict[int, Function] = {}

    def function_of(self, shown: ShownStack) -> Function:
        if not (function := self._functions.get(shown.number)):
            self._make_room()
            kept = shown.functions if shown.is_importing else shown.functions[-_INLINE_FRAMES - 1 :]
            function = self._functions[shown.number] = self._stacks.stack_of(kept).function
        return function

    def line_of(self, shown: ShownStack) -> Function:
        """The innermost of the user's lines, or else of any."""
        if not (line := self._lines.get(shown.number)):
            self._make_room()
            frames = list(zip(shown.functions, shown.lines.split(), strict=True))
            kept = frames if shown.is_importing else _deciding(frames)
            stack = self._stacks.stack_of(at_lines((Function(*function), int(at)) for function, at in kept))
            line = self._lines[shown.number] = stack.users_frame() or stack.function
        return line

    def _make_room(self) -> None:
        if len(self._stacks.all) > _MOST_STACKS:
            self._stacks = Stacks()
        if len(self._functions) + len(self._lines) > _MOST_KNOWN_PLACES:
            self._functions, self._lines = {}, {}


def _deciding(frames: list[_Frame]) -> list[_Frame]:
    end = len(frames)
    while end and not _ends_search(frames[end - 1][0]):
        end -= 1
    return frames[:end][-_INLINE_FRAMES - 1 :] + frames[end:][-_INLINE_FRAMES - 1 :]


@lru_cache(maxsize=20_000)
def _ends_search(name_file_line: tuple[str, str, int]) -> bool:
    """For the user's innermost frame."""
    function = Function(*name_file_line)
    return function.is_own_code() or function.begins_a_child()
