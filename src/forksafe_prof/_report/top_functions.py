"""Each process's top functions, for the table at the end of a capture.

They are the report's self times (`Profile.by_self`), ranked by CPU time. The samples come from the export as
it writes them, because reading a large trace back would take several times as long as writing it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from forksafe_prof._report.frames import Function
from forksafe_prof._report.stacks import Profile, Stack, Stacks, Time, combined

_MOST_FUNCTIONS = 3
# Self time needs only the innermost function and the comprehensions that run inside it. Whole stacks would
# take far more memory.
_INNERMOST_FRAMES = 8

_Frames = tuple[tuple[str, str, int], ...]  # name, file and line, from the outermost


class ProcessTop(NamedTuple):
    busiest: Sequence[tuple[Function, Time]] = ()  # over all threads; most CPU time first
    usual_place: Function | None = None  # where the main thread spent longest, running or not


class TopFunctions:
    """Pass it to the export as its `SampleListener`."""

    def __init__(self) -> None:
        self.by_pid: dict[int, ProcessTop] = {}
        self._stacks = Stacks()
        self._known: dict[_Frames, Stack] = {}
        self._main_thread, self._other_threads = Profile(), Profile()

    def add_sample(self, frames: _Frames, is_main_thread: bool, wall_ns: int, cpu_ns: int) -> None:
        frames = frames[-_INNERMOST_FRAMES:]
        stack = self._known.get(frames) or self._known.setdefault(frames, self._stacks.stack_of(frames))
        time = (self._main_thread if is_main_thread else self._other_threads).times[stack]
        time.wall_ns += wall_ns
        time.cpu_ns += cpu_ns

    def end_process(self, pid: int) -> None:
        by_self = combined([self._main_thread, self._other_threads]).by_self()
        busiest = sorted(by_self.items(), key=lambda item: -item[1].cpu_ns)[:_MOST_FUNCTIONS]
        self.by_pid[pid] = ProcessTop(busiest, next(iter(self._main_thread.by_self()), None))
        self._main_thread, self._other_threads = Profile(), Profile()
        self._known.clear()
