"""Turns samples into slices: one for each run of a function, and under those, one for each line and state."""

from dataclasses import dataclass, field
from typing import Protocol

from forksafe_prof._export.shown_stacks import ShownStack, ShownStacks
from forksafe_prof._export.stack_table import StackTable
from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.conventions import COARSE_SAMPLES, NATIVE_STATE, PYTHON_STATE, SAMPLE_TOTALS
from forksafe_prof._formats.sink import Edge, EndedFrames, Sink, Track
from forksafe_prof._native.core import common_length
from forksafe_prof._spool.layout import IS_NATIVE, IS_TORN
from forksafe_prof._spool.sample import RUNNING, WAITS, Coarse, Function, Sample, Total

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
_OTHER_WAIT = WAITS.index("other")
_NO_STACK = ShownStack()
_STATES_IN_A_BATCH = 500
_TOTALS_IN_AN_EVENT = 5000

# Samples in a row that agree in all of this become one slice: the stack, whether the thread ran for most of
# the sample, its wait and subject, whether it held the GIL, and its tasks.
_State = tuple[ShownStack, bool, str, str, bool, int]


class SampleListener(Protocol):
    """Hears of all sampled time that goes into the trace, one process after another."""

    def add_time(self, stack: ShownStack, wall_ns: int, cpu_ns: int, native_ns: int, is_main: bool) -> None:
        """A native thread's stack is empty."""

    def end_process(self, pid: int) -> None:
        """The time since the last call was that of the process with this pid in the trace."""


@dataclass(slots=True)
class _SampledThread:
    track: Track
    category: str  # of its states
    is_main: bool
    functions: tuple[Function, ...] = ()
    starts: list[Edge] = field(default_factory=list)  # of each frame
    state: _State | None = None
    state_start: Edge = (0, 0)
    native_start_ns: int = 0  # `native_ns` when the state began
    woke_ns: int | None = None  # the latest wake in this state
    until_ns: int = 0
    ran_ns: int = 0  # these two are sums over its samples so far
    native_ns: int = 0


class SampleExporter:
    """Of one process."""

    def __init__(
        self,
        sink: Sink,
        tracks: Tracks,
        window_ns: tuple[int, int],
        listener: SampleListener | None,
        stacks: ShownStacks,
    ) -> None:
        self._sink = sink
        self._tracks = tracks
        self._start_ns, self._end_ns = window_ns
        self._listener = listener
        self._count = listener.add_time if listener else lambda *times: None
        self._table = StackTable(sink, tracks.pid, self._start_ns)
        self._threads: dict[tuple[int, bool], _SampledThread] = {}
        # Slices wait here, so that the table can be written before them in few events.
        self._ended_frames: list[EndedFrames] = []
        self._ended_states: list[tuple[Track, str, str, int, int, dict[str, object]]] = []
        self.coarse: Coarse | None = None
        self._totals_until_ns = 0  # totals count in place of the samples before this
        self.stacks = stacks
        self.cut_ns = self.torn_ns = 0

    @property
    def files(self) -> dict[str, str]:
        """Those with a line in the trace, and for a cell its hash."""
        return {file: self.stacks.cells.hashes.get(file, "") for file in self._table.files}

    def add(self, sample: Sample) -> None:
        (
            tid,
            since_ns,
            until_ns,
            sampled,
            running_ns,
            wait,
            subject,
            holds_gil,
            is_native,
            native_ns,
            is_torn,
            tasks,
            has_woken,
        ) = sample
        stack = _NO_STACK if is_native else self.stacks.of(sampled, is_torn)
        if not (stack.number or is_native) or (stack.is_service and not running_ns and not holds_gil):
            return
        thread = self._threads.get((tid, is_native))
        earliest_ns = thread.until_ns if thread else self._start_ns
        wall_ns = until_ns - since_ns
        # Cut here, and not by the sink: CPU time is cut in proportion, and equal slices keep their order.
        if since_ns < earliest_ns or until_ns > self._end_ns or wall_ns <= 0:
            has_woken = has_woken and since_ns >= earliest_ns
            since_ns, until_ns = max(since_ns, earliest_ns), min(until_ns, self._end_ns)
            if until_ns <= since_ns:
                return
            whole_ns, wall_ns = wall_ns, until_ns - since_ns
            running_ns, native_ns = running_ns * wall_ns // whole_ns, native_ns * wall_ns // whole_ns
        thread = thread or self._add_thread(tid, is_native)

        if since_ns != thread.until_ns:
            self._switch(thread, None, thread.until_ns)
        tasks = tasks and max(tasks - stack.kernel_tasks, 1)
        state = stack, 2 * running_ns >= wall_ns, wait, subject, holds_gil, tasks
        if state != thread.state:
            self._switch(thread, state, since_ns)
        if has_woken:
            thread.woke_ns = since_ns
        thread.until_ns = until_ns
        thread.ran_ns += running_ns
        thread.native_ns += native_ns
        if since_ns >= self._totals_until_ns:
            self._count(stack, wall_ns, running_ns, native_ns, thread.is_main)
            if is_torn or stack.has_cut:
                self._count_unsure(stack, is_torn, wall_ns)

    def begin_coarse(self, coarse: Coarse) -> None:
        self.coarse = coarse
        since_ns, until_ns = max(coarse.since_ns, self._start_ns), min(coarse.until_ns, self._end_ns)
        if since_ns < until_ns:
            track, args = self._tracks.of_thread(0, COARSE_SAMPLES), {"period_us": coarse.period_ns // 1000}
            self._sink.slice(track, "fsprof", COARSE_SAMPLES, since_ns, until_ns, args)
        # Totals cannot be cut to the window. If that would matter, the coarse samples count after all.
        if 100 * (until_ns - since_ns) >= 99 * (coarse.until_ns - coarse.since_ns):
            self._totals_until_ns = coarse.until_ns

    def add_totals(self, tid: int, totals: list[Total]) -> None:
        if not self._totals_until_ns:
            return
        for start in range(0, len(totals), _TOTALS_IN_AN_EVENT):
            part = totals[start : start + _TOTALS_IN_AN_EVENT]
            self._write_totals(tid, True, [total for total in part if total[2] & IS_NATIVE])
            self._write_totals(tid, False, [total for total in part if not total[2] & IS_NATIVE])

    def close(self) -> None:
        for thread in self._threads.values():
            self._switch(thread, None, thread.until_ns)
        self._flush()
        if self._listener:
            self._listener.end_process(self._tracks.pid)

    def _add_thread(self, tid: int, is_native: bool) -> _SampledThread:
        """A C library's thread gets both rows if it calls back into Python."""
        purpose, category = ("native", NATIVE_STATE) if is_native else ("samples", PYTHON_STATE)
        track, is_main = self._tracks.of_thread(tid, purpose), tid == self._tracks.os_pid
        thread = self._threads[tid, is_native] = _SampledThread(track, category, is_main)
        thread.until_ns = self._start_ns
        return thread

    def _count_unsure(self, stack: ShownStack, is_torn: bool, wall_ns: int) -> None:
        self.cut_ns += wall_ns * stack.has_cut
        self.torn_ns += wall_ns * is_torn

    def _write_totals(self, tid: int, is_native: bool, totals: list[Total]) -> None:
        rows, thread = [], self._threads.get((tid, is_native))
        for sampled, wait, flags, wall_ns, cpu_ns, native_ns in totals:
            is_torn = flags & IS_TORN != 0
            stack = _NO_STACK if is_native else self.stacks.of(sampled, is_torn)
            if stack.is_service:  # its idle samples are left out, and a total does not tell which those were
                wall_ns = cpu_ns
            if wall_ns and (stack.number or is_native):
                thread = thread or self._add_thread(tid, is_native)
                self._table.add(stack)
                self._count(stack, wall_ns, cpu_ns, native_ns, thread.is_main)
                if is_torn or stack.has_cut:
                    self._count_unsure(stack, is_torn, wall_ns)
                wait = wait if wait < _OTHER_WAIT else _OTHER_WAIT
                rows.append(f"{stack.number} {wait} {wall_ns // 1000} {cpu_ns // 1000} {native_ns // 1000}")
        if thread and rows:
            self._table.flush()
            fields = {"ph": "M", "name": SAMPLE_TOTALS, "args": {"rows": " ".join(rows)}}
            self._sink.event(thread.track, self._start_ns, fields)

    def _switch(self, thread: _SampledThread, state: _State | None, time_ns: int) -> None:
        # With the clock at each edge, a reader can tell running from waiting in any stretch between two.
        edge = time_ns, thread.ran_ns // 1000
        old, new, starts = thread.functions, state[0].functions if state else (), thread.starts
        kept = common_length(old, new)
        if kept < len(old):
            self._ended_frames.append((thread.track, old[kept:], starts[kept:], edge))
        starts[kept:] = (edge,) * (len(new) - kept)
        if thread.state:
            self._end_state(thread, thread.state, edge)
        thread.functions, thread.state, thread.state_start = new, state, edge
        thread.native_start_ns, thread.woke_ns = thread.native_ns, None
        if state:
            self._table.add(state[0])

    def _end_state(self, thread: _SampledThread, state: _State, end: Edge) -> None:
        stack, is_running, wait, subject, holds_gil, tasks = state
        start_ns, cpu_start_us = thread.state_start
        args: dict[str, object] = {"cpu_us": end[1] - cpu_start_us, "wait": wait}
        if stack.number:
            args["stack"] = stack.number
        if stack.has_lines:
            args["lines"] = stack.lines
        if subject:
            args["subject"] = subject
        if holds_gil:
            args["holds_gil"] = True
        if tasks:
            args["tasks"] = tasks
        if thread.woke_ns is not None:
            args["woke_us"] = max((thread.woke_ns - start_ns) // 1000, 1)
        if thread.native_ns and (native_us := thread.native_ns // 1000 - thread.native_start_ns // 1000):
            args["native_us"] = native_us
        name = RUNNING if is_running else _WAIT_NAMES.get(wait, "waiting")
        if stack.line:
            name = f"line {stack.line}: {name}"
        self._ended_states.append((thread.track, thread.category, name, start_ns, end[0], args))
        if len(self._ended_states) >= _STATES_IN_A_BATCH:
            self._flush()

    def _flush(self) -> None:
        self._table.flush()
        # Arguments would be half of a long capture's JSON, and the table and the states say the same.
        self._sink.frames(self._ended_frames, 2 * self.coarse.period_ns if self.coarse else 0)
        write = self._sink.slice
        # After the frames: of slices with equal times, the first is the outer.
        for state in self._ended_states:
            write(*state)
        self._ended_frames, self._ended_states = [], []
