"""Turns samples into slices: one for each run of a function, and under those, one for each line and state."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from forksafe_prof._export import shell
from forksafe_prof._export.cells import CellNames
from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.conventions import NATIVE_STATE, PYTHON_SAMPLE, PYTHON_STATE, TORN_STACK
from forksafe_prof._formats.sink import Sink, Track
from forksafe_prof._spool.sample import RUNNING, Sample, SampledFrame

_IMPORTLIB = "<frozen importlib."
_TORN = SampledFrame(TORN_STACK, "", 0)
_WAIT_NAMES = {
    "core": "waiting for a core",
    "gil": "waiting for the GIL",
    "lock": "waiting for a lock",
    "pipe": "waiting for a pipe",
    "socket": "waiting for a socket",
    "disk": "waiting for the disk",
    "child": "waiting for a child",
    "sleep": "sleeping",
}
_MOST_CACHED_FRAMES = 200_000

_Function = tuple[str, str, int]  # name, file and first line


class SampleListener(Protocol):
    """Hears of each sample that goes into the trace, one process after another."""

    def add_sample(self, sample: Sample, is_main_thread: bool) -> None:
        """Its frames and times are as the trace has them."""

    def end_process(self, pid: int) -> None:
        """The samples since the last call were those of the process with this pid in the trace."""


class _ShownStack(NamedTuple):
    frames: tuple[SampledFrame, ...] = ()
    functions: tuple[_Function, ...] = ()
    lines: str = ""  # of the frames, as the trace has them; empty if none is known
    kernel_tasks: int = 0  # these two are as in `shell.UsersPart`
    is_service: bool = False


class _State(NamedTuple):
    """Samples in a row that agree in all of this become one slice."""

    stack: _ShownStack
    is_running: bool  # for most of the sample
    wait: str
    subject: str
    holds_gil: bool
    tasks: int


@dataclass(slots=True)
class _SampledThread:
    track: Track
    category: str  # of its states
    functions: tuple[_Function, ...] = ()
    starts: list[tuple[int, int]] = field(default_factory=list)  # of each frame: the time, and `ran_ns` then
    state: _State | None = None
    state_start: tuple[int, int, int] = (0, 0, 0)  # the time, and `ran_ns` and `native_ns` then
    woke_ns: int | None = None  # the latest wake in this state
    until_ns: int = 0
    ran_ns: int = 0  # these two are sums over its samples so far
    native_ns: int = 0


def _with_cut(sample: Sample) -> list[SampledFrame]:
    frames = list(sample.frames)
    if sample.cut:
        frames.insert(sample.cut_at, SampledFrame(f"({sample.cut:,} frames cut)", "", 0))
    return frames


class SampleExporter:
    """Of one process."""

    def __init__(
        self, sink: Sink, tracks: Tracks, window_ns: tuple[int, int], listener: SampleListener | None
    ) -> None:
        self._sink = sink
        self._tracks = tracks
        self._start_ns, self._end_ns = window_ns
        self._listener = listener
        self._stacks: dict[object, _ShownStack] = {}
        self._cached_frames = 0
        self._threads: dict[tuple[int, bool], _SampledThread] = {}
        self.own_folder = ""  # time in our own frames goes to their caller
        self.cut_ns = self.torn_ns = 0
        self.cells = CellNames()
        self.files: dict[str, str] = {}  # those with a line in the trace, and for a cell its hash

    def add(self, sample: Sample) -> None:
        thread = self._threads.get((sample.tid, sample.is_native))
        # Cut here, and not by the sink: CPU time is cut in proportion, and equal slices keep their order.
        since_ns = max(sample.since_ns, self._start_ns, thread.until_ns if thread else 0)
        until_ns = min(sample.until_ns, self._end_ns)
        if until_ns <= since_ns:
            return
        stack = _ShownStack() if sample.is_native else self._stack_of(sample)
        if not stack.frames and not sample.is_native:
            return
        if stack.is_service and not sample.running_ns and not sample.holds_gil:
            return
        thread = thread or self._add_thread(sample)
        wall_ns, whole_ns = until_ns - since_ns, sample.until_ns - sample.since_ns
        running_ns = min(max(sample.running_ns, 0), whole_ns) * wall_ns // whole_ns
        native_ns = max(sample.native_ns, 0) * wall_ns // whole_ns

        if since_ns != thread.until_ns:
            self._switch(thread, None, thread.until_ns)
        tasks = sample.tasks and max(sample.tasks - stack.kernel_tasks, 1)
        state = _State(stack, 2 * running_ns >= wall_ns, sample.wait, sample.subject, sample.holds_gil, tasks)
        if state != thread.state:
            self._switch(thread, state, since_ns)
        if sample.has_woken and since_ns == sample.since_ns:
            thread.woke_ns = since_ns
        thread.until_ns = until_ns
        thread.ran_ns += running_ns
        thread.native_ns += native_ns
        self.cut_ns += wall_ns if sample.cut else 0
        self.torn_ns += wall_ns if sample.is_torn else 0
        if self._listener:
            shown = sample._replace(
                since_ns=since_ns,
                until_ns=until_ns,
                frames=stack.frames,
                running_ns=running_ns,
                native_ns=native_ns,
            )
            self._listener.add_sample(shown, sample.tid == self._tracks.os_pid)

    def close(self) -> None:
        for thread in self._threads.values():
            self._switch(thread, None, thread.until_ns)
        if self._listener:
            self._listener.end_process(self._tracks.pid)

    def _add_thread(self, sample: Sample) -> _SampledThread:
        """A C library's thread gets both rows if it calls back into Python."""
        purpose, category = ("native", NATIVE_STATE) if sample.is_native else ("samples", PYTHON_STATE)
        thread = _SampledThread(self._tracks.of_thread(sample.tid, purpose), category)
        self._threads[sample.tid, sample.is_native] = thread
        return thread

    def _stack_of(self, sample: Sample) -> _ShownStack:
        key = sample.frames, sample.cut_at, sample.cut, sample.is_torn
        if (stack := self._stacks.get(key)) is None:
            if self._cached_frames > _MOST_CACHED_FRAMES:
                self._stacks, self._cached_frames = {}, 0
            self._cached_frames += len(sample.frames) + 1
            part = shell.users_part(_with_cut(sample))
            frames = self._shown_frames(part.frames, sample.is_torn)
            self.files.update((f.file, self.cells.hashes.get(f.file, "")) for f in frames if f.line)
            lines = " ".join(str(frame.line) for frame in frames) if any(f.line for f in frames) else ""
            functions = tuple(frame[:3] for frame in frames)
            stack = _ShownStack(frames, functions, lines, part.kernel_tasks, part.is_service)
            self._stacks[key] = stack
        return stack

    def _shown_frames(self, frames: Sequence[SampledFrame], is_torn: bool) -> tuple[SampledFrame, ...]:
        shown = [_TORN] if is_torn else []
        own_prefix = self.own_folder + os.sep
        for frame in frames:
            is_own = self.own_folder and frame.file.startswith(own_prefix)
            # Each import goes through half a dozen frames of importlib. The first stands for them all.
            is_machinery = (
                shown and frame.file.startswith(_IMPORTLIB) and shown[-1].file.startswith(_IMPORTLIB)
            )
            if not is_own and not is_machinery:
                file = self.cells.name_of(frame.file)
                shown.append(frame if file is frame.file else frame._replace(file=file))
        return tuple(shown)

    def _switch(self, thread: _SampledThread, state: _State | None, time_ns: int) -> None:
        functions = state.stack.functions if state else ()
        if functions != thread.functions:
            self._switch_functions(thread, functions, time_ns)
        if thread.state:  # after the functions: of slices with equal times, the first written is the outer
            self._write_state(thread, thread.state, time_ns)
        thread.state, thread.state_start = state, (time_ns, thread.ran_ns, thread.native_ns)
        thread.woke_ns = None

    def _switch_functions(
        self, thread: _SampledThread, functions: tuple[_Function, ...], time_ns: int
    ) -> None:
        kept = 0
        for old, new in zip(thread.functions, functions, strict=False):
            if old != new:
                break
            kept += 1
        ended = zip(thread.functions[kept:], thread.starts[kept:], strict=True)
        for (name, file, line), (start_ns, ran_ns) in ended:
            # With the clock at each edge, a reader can tell running from waiting in any stretch between two.
            clock = {"cpu_start_us": ran_ns // 1000, "cpu_us": thread.ran_ns // 1000 - ran_ns // 1000}
            args = {"file": file, "line": line, **clock}
            self._sink.slice(thread.track, PYTHON_SAMPLE, name, start_ns, time_ns, args)
        thread.starts[kept:] = [(time_ns, thread.ran_ns)] * (len(functions) - kept)
        thread.functions = functions

    def _write_state(self, thread: _SampledThread, state: _State, time_ns: int) -> None:
        start_ns, ran_ns, native_ns = thread.state_start
        args: dict[str, object] = {"cpu_us": thread.ran_ns // 1000 - ran_ns // 1000, "wait": state.wait}
        if state.stack.lines:
            args["lines"] = state.stack.lines
        if state.subject:
            args["subject"] = state.subject
        if state.holds_gil:
            args["holds_gil"] = True
        if state.tasks:
            args["tasks"] = state.tasks
        if thread.woke_ns is not None:
            args["woke_us"] = max((thread.woke_ns - start_ns) // 1000, 1)
        if native_us := thread.native_ns // 1000 - native_ns // 1000:
            args["native_us"] = native_us
        name = RUNNING if state.is_running else _WAIT_NAMES.get(state.wait, "waiting")
        if state.stack.frames and (line := state.stack.frames[-1].line):
            name = f"line {line}: {name}"
        self._sink.slice(thread.track, thread.category, name, start_ns, time_ns, args)
