"""Each process's top functions, for the table at the end of a capture.

They are the report's self times (`Profile.by_self`), ranked by CPU time. The samples come from the export as
it writes them, because reading a large trace back would take several times as long as writing it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from forksafe_prof._export.shown_stacks import ShownStack
from forksafe_prof._report import imports
from forksafe_prof._report.frames import NATIVE_THREADS, Function, at_lines
from forksafe_prof._report.stacks import Stacks, Time, native_left_over

_MOST_FUNCTIONS = 3
_INLINE_FRAMES = 4  # the most comprehensions that are looked for inside one another
_MOST_CACHED_FRAMES = 2_000_000
_MOST_STACKS = 50_000  # so few that `Stacks` never fills up

_Frame = tuple[tuple[str, str, int], int]  # a function, and its current line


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
        self._times: defaultdict[Function, Time] = defaultdict(Time)
        self._lines: defaultdict[Function, Counter[Function]] = defaultdict(Counter)
        self._main_thread: Counter[Function] = Counter()
        self._native_ns = 0
        self._places = _Places()

    def add_time(self, stack: ShownStack, wall_ns: int, cpu_ns: int, native_ns: int, is_main: bool) -> None:
        if not stack.number:
            self._native_ns += cpu_ns
            return
        function, line = self._places.of(stack)
        time = self._times[function]
        time.wall_ns += wall_ns
        time.cpu_ns += cpu_ns
        time.native_ns += native_ns
        if line.line:
            self._lines[function][line] += cpu_ns + native_ns
        if is_main:
            self._main_thread[function] += wall_ns

    def end_process(self, pid: int) -> None:
        times = dict(self._times)
        if left_over := native_left_over(self._native_ns, times.values()):
            times[NATIVE_THREADS] = left_over
        ranked = sorted(times.items(), key=lambda item: (-item[1].all_cpu_ns, -item[1].wall_ns, item[0]))
        busiest = [
            TopFunction(function, time, _largest(self._lines[function]))
            for function, time in ranked[:_MOST_FUNCTIONS]
        ]
        self.by_pid[pid] = ProcessTop(busiest, _largest(self._main_thread))
        for table in (self._times, self._lines, self._main_thread):
            table.clear()
        self._native_ns = 0


def _largest(counts: Counter[Function]) -> Function | None:
    return max(counts, key=counts.__getitem__, default=None)


class _Places:
    """Reads samples' stacks as the report does."""

    def __init__(self) -> None:
        self._cached_frames = 0
        self._stacks = Stacks()
        self._known: dict[ShownStack, tuple[Function, Function]] = {}

    def of(self, shown: ShownStack) -> tuple[Function, Function]:
        """The innermost function, and the innermost of the user's lines or else of any."""
        if not (place := self._known.get(shown)):
            if self._cached_frames > _MOST_CACHED_FRAMES:
                self._known, self._cached_frames = {}, 0
            if len(self._stacks.all) > _MOST_STACKS:
                self._stacks = Stacks()
            self._cached_frames += len(shown.functions)
            kept = _deciding(list(zip(shown.functions, map(int, shown.lines.split()), strict=True)))
            stack = self._stacks.stack_of(function for function, _ in kept)
            lines = self._stacks.stack_of(at_lines((Function(*function), line) for function, line in kept))
            place = self._known[shown] = stack.function, lines.users_frame() or lines.function
        return place


def _deciding(frames: list[_Frame]) -> list[_Frame]:
    """Those that a sample's place depends on. To read all of each stack would double the export's time."""
    if any(function[1].startswith(imports.MACHINERY) for function, _ in frames):
        return frames
    end = len(frames)
    while end and not _ends_search(frames[end - 1][0]):
        end -= 1
    return frames[:end][-_INLINE_FRAMES - 1 :] + frames[end:][-_INLINE_FRAMES - 1 :]


@lru_cache(maxsize=20_000)
def _ends_search(name_file_line: tuple[str, str, int]) -> bool:
    """For the user's innermost frame."""
    function = Function(*name_file_line)
    return function.is_own_code() or function.begins_a_child()
