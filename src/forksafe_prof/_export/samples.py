"""Turns stack samples into slices, one for each run of equal frames, and adds up where the time went."""

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.sink import Sink, Track

_IMPORTLIB = "<frozen importlib."
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class Function(NamedTuple):
    name: str
    file: str
    line: int


class Share(NamedTuple):
    """Time with this function innermost, summed over threads."""

    function: Function
    sampled_ns: int
    running_ns: int


@dataclass(slots=True)
class _SampledThread:
    track: Track
    stack: tuple[Function, ...] = ()
    starts: list[tuple[int, int]] = field(default_factory=list)  # of each frame: the time, and `ran_ns` then
    until_ns: int = 0
    cpu_ns: int = 0
    ran_ns: int = 0  # the CPU time that has been shared out among samples
    sampled: Counter[Function] = field(default_factory=Counter)


class SampleExporter:
    def __init__(self, sink: Sink, tracks: Tracks, not_before_ns: int) -> None:
        self._sink = sink
        self._tracks = tracks
        self._not_before_ns = not_before_ns
        self._frames: dict[int, Function] = {}
        self._stacks: dict[int, tuple[Function, ...]] = {}
        self._threads: dict[int, _SampledThread] = {}
        self._running: Counter[Function] = Counter()
        self.own_folder = ""  # time in our own frames goes to their caller
        self.latest_ns = 0

    def define_frame(self, key: int, function: Function) -> None:
        self._frames[key] = function

    def define_stack(self, key: int, frame_keys: tuple[int, ...]) -> None:
        stack: list[Function] = []
        for function in map(self._frames.__getitem__, frame_keys):
            is_own = self.own_folder and function.file.startswith(self.own_folder + os.sep)
            # Each import goes through half a dozen frames of importlib. The first stands for them all.
            is_machinery = (
                stack and function.file.startswith(_IMPORTLIB) and stack[-1].file.startswith(_IMPORTLIB)
            )
            if not is_own and not is_machinery:
                stack.append(function)
        self._stacks[key] = tuple(stack)

    def add(self, tid: int, since_ns: int, until_ns: int, cpu_ns: int, stack_key: int) -> None:
        """A sample stands for the time since the one before: a long C call can keep the sampler waiting."""
        self.latest_ns = until_ns
        stack = self._stacks[stack_key]
        thread = self._threads.get(tid)
        if thread is None:
            thread = self._threads[tid] = _SampledThread(
                self._tracks.of_thread(tid, "samples"), cpu_ns=cpu_ns
            )
        used_ns, thread.cpu_ns = cpu_ns - thread.cpu_ns, cpu_ns
        since_ns = max(since_ns, self._not_before_ns, thread.until_ns)
        if until_ns <= since_ns:
            return
        if since_ns != thread.until_ns:
            self._switch(thread, (), thread.until_ns)  # the thread had no Python frames in between
        if stack != thread.stack:
            self._switch(thread, stack, since_ns)
        thread.until_ns = until_ns
        used_ns = min(max(used_ns, 0), until_ns - since_ns)
        thread.ran_ns += used_ns
        # In the totals, a comprehension is part of the function that it is written in.
        if owner := next((f for f in reversed(stack) if not f.name.endswith(_COMPREHENSIONS)), None):
            thread.sampled[owner] += until_ns - since_ns
            self._running[owner] += used_ns

    def _switch(self, thread: _SampledThread, stack: tuple[Function, ...], time_ns: int) -> None:
        kept = 0
        for old, new in zip(thread.stack, stack, strict=False):
            if old != new:
                break
            kept += 1
        for function, (start_ns, ran_ns) in zip(thread.stack[kept:], thread.starts[kept:], strict=True):
            # With the clock at each edge, a reader can tell running from waiting in any stretch between two.
            clock = {"cpu_start_us": ran_ns // 1000, "cpu_us": thread.ran_ns // 1000 - ran_ns // 1000}
            args = {"file": function.file, "line": function.line, **clock}
            self._sink.slice(thread.track, "python_sample", function.name, start_ns, time_ns, args)
        thread.starts[kept:] = [(time_ns, thread.ran_ns)] * (len(stack) - kept)
        thread.stack = stack

    def close(self) -> None:
        for thread in self._threads.values():
            self._switch(thread, (), thread.until_ns)

    def usual_place(self, tid: int) -> Function | None:
        """Where a thread spent most of its time, running or not."""
        thread = self._threads.get(tid)
        return thread.sampled.most_common(1)[0][0] if thread and thread.sampled else None

    def top(self, count: int) -> list[Share]:
        """Functions that ran come first; otherwise every idle thread would outrank the work."""
        sampled: Counter[Function] = Counter()
        for thread in self._threads.values():
            sampled.update(thread.sampled)
        shares = (Share(function, ns, self._running[function]) for function, ns in sampled.items())
        return sorted(shares, key=lambda share: (-share.running_ns, -share.sampled_ns))[:count]
