"""Turns stack samples into slices, one for each run of equal frames."""

import os
from dataclasses import dataclass, field
from typing import Protocol

from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.sink import Sink, Track
from forksafe_prof._spool.sample import Sample, SampledFrame

_IMPORTLIB = "<frozen importlib."

_Function = tuple[str, str, int]  # name, file and first line


class SampleListener(Protocol):
    """Hears of each sample that goes into the trace, one process after another."""

    def add_sample(
        self, frames: tuple[_Function, ...], is_main_thread: bool, wall_ns: int, cpu_ns: int
    ) -> None:
        """`frames` are from the outermost."""

    def end_process(self, pid: int) -> None:
        """The samples since the last call were those of the process with this pid in the trace."""


@dataclass(slots=True)
class _SampledThread:
    track: Track
    stack: tuple[_Function, ...] = ()
    starts: list[tuple[int, int]] = field(default_factory=list)  # of each frame: the time, and `ran_ns` then
    until_ns: int = 0
    ran_ns: int = 0  # the CPU time that has been shared out among samples


class SampleExporter:
    def __init__(
        self, sink: Sink, tracks: Tracks, window_ns: tuple[int, int], listener: SampleListener | None
    ) -> None:
        self._sink = sink
        self._tracks = tracks
        self._start_ns, self._end_ns = window_ns
        self._listener = listener
        self._stacks: dict[tuple[SampledFrame, ...], tuple[_Function, ...]] = {}
        self._threads: dict[int, _SampledThread] = {}
        self.own_folder = ""  # time in our own frames goes to their caller
        self.latest_ns = 0

    def _shown(self, frames: tuple[SampledFrame, ...]) -> tuple[_Function, ...]:
        stack: list[_Function] = []
        for frame in frames:
            is_own = self.own_folder and frame.file.startswith(self.own_folder + os.sep)
            # Each import goes through half a dozen frames of importlib. The first stands for them all.
            is_machinery = stack and frame.file.startswith(_IMPORTLIB) and stack[-1][1].startswith(_IMPORTLIB)
            if not is_own and not is_machinery:
                stack.append(frame[:3])
        return tuple(stack)

    def add(self, sample: Sample) -> None:
        tid, until_ns = sample.tid, sample.until_ns
        self.latest_ns = max(self.latest_ns, until_ns)
        stack = self._stacks.get(sample.frames)
        if stack is None:
            stack = self._stacks[sample.frames] = self._shown(sample.frames)
        thread = self._threads.get(tid)
        if thread is None:
            thread = self._threads[tid] = _SampledThread(self._tracks.of_thread(tid, "samples"))
        since_ns = max(sample.since_ns, self._start_ns, thread.until_ns)
        if until_ns <= since_ns:
            return
        if since_ns != thread.until_ns:
            self._switch(thread, (), thread.until_ns)  # the thread had no Python frames in between
        if stack != thread.stack:
            self._switch(thread, stack, since_ns)
        thread.until_ns = until_ns
        used_ns = min(max(sample.running_ns, 0), until_ns - since_ns)
        thread.ran_ns += used_ns
        if self._listener and stack and since_ns < self._end_ns:
            wall_ns = min(until_ns, self._end_ns) - since_ns  # as the trace is cut at the window's end
            self._listener.add_sample(stack, tid == self._tracks.os_pid, wall_ns, min(used_ns, wall_ns))

    def _switch(self, thread: _SampledThread, stack: tuple[_Function, ...], time_ns: int) -> None:
        kept = 0
        for old, new in zip(thread.stack, stack, strict=False):
            if old != new:
                break
            kept += 1
        for function, (start_ns, ran_ns) in zip(thread.stack[kept:], thread.starts[kept:], strict=True):
            # With the clock at each edge, a reader can tell running from waiting in any stretch between two.
            clock = {"cpu_start_us": ran_ns // 1000, "cpu_us": thread.ran_ns // 1000 - ran_ns // 1000}
            args = {"file": function[1], "line": function[2], **clock}
            self._sink.slice(thread.track, "python_sample", function[0], start_ns, time_ns, args)
        thread.starts[kept:] = [(time_ns, thread.ran_ns)] * (len(stack) - kept)
        thread.stack = stack

    def close(self) -> None:
        for thread in self._threads.values():
            self._switch(thread, (), thread.until_ns)
        if self._listener:
            self._listener.end_process(self._tracks.pid)
