"""Each process's top functions, for the table at the end of a capture.

They are the report's self times (`Profile.by_self`), ranked by CPU time. The samples come from the export as
it writes them, because reading a large trace back would take several times as long as writing it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from forksafe_prof._report import imports
from forksafe_prof._report.frames import NATIVE_THREADS, Function, at_lines
from forksafe_prof._report.stacks import Stacks, Time, native_left_over
from forksafe_prof._spool.sample import Sample, SampledFrame

_MOST_FUNCTIONS = 3
_INLINE_FRAMES = 4  # the most comprehensions that are looked for inside one another
_MOST_CACHED_FRAMES = 200_000
_MOST_STACKS = 50_000  # so few that `Stacks` never fills up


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

    def add_sample(self, sample: Sample, is_main_thread: bool) -> None:
        if sample.is_native:
            self._native_ns += sample.running_ns
            return
        function, line = self._places.of(sample.frames)
        time, wall_ns = self._times[function], sample.until_ns - sample.since_ns
        time.wall_ns += wall_ns
        time.cpu_ns += sample.running_ns
        time.native_ns += sample.native_ns
        if line.line:
            self._lines[function][line] += sample.running_ns + sample.native_ns
        if is_main_thread:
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
        # By id, since the export passes one tuple for equal stacks. It is kept, so that its id is not reused.
        self._known: dict[int, tuple[Function, Function, object]] = {}

    def of(self, frames: tuple[SampledFrame, ...]) -> tuple[Function, Function]:
        """The innermost function, and the innermost of the user's lines or else of any."""
        if id(frames) not in self._known:
            if self._cached_frames > _MOST_CACHED_FRAMES:
                self._known, self._cached_frames = {}, 0
            if len(self._stacks.all) > _MOST_STACKS:
                self._stacks = Stacks()
            self._cached_frames += len(frames)
            kept = _deciding(frames)
            stack = self._stacks.stack_of(frame[:3] for frame in kept)
            lines = self._stacks.stack_of(at_lines((Function(*frame[:3]), frame.line) for frame in kept))
            self._known[id(frames)] = stack.function, lines.users_frame() or lines.function, frames
        return self._known[id(frames)][:2]


def _deciding(frames: tuple[SampledFrame, ...]) -> tuple[SampledFrame, ...]:
    """Those that a sample's place depends on. To read all of each stack would double the export's time."""
    if any(frame.file.startswith(imports.MACHINERY) for frame in frames):
        return frames
    end = len(frames)
    while end and not _ends_search(frames[end - 1][:3]):
        end -= 1
    return frames[:end][-_INLINE_FRAMES - 1 :] + frames[end:][-_INLINE_FRAMES - 1 :]


@lru_cache(maxsize=20_000)
def _ends_search(name_file_line: tuple[str, str, int]) -> bool:
    """For the user's innermost frame."""
    function = Function(*name_file_line)
    return function.is_own_code() or function.begins_a_child()
