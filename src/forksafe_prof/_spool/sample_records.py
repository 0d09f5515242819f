"""Decodes one worker's sample records, of either version."""

import struct
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.sample import WAITS, Sample, SampledFrame

_MOST_KEPT_STACKS = 4096
_MOST_DEPTH = 4096


class _Stack(NamedTuple):
    frames: tuple[SampledFrame, ...]
    cut_at: int = 0
    cut: int = 0


class _State(NamedTuple):
    """What a thread has been doing since `since_ns`."""

    since_ns: int
    subject: int
    stack: _Stack
    native_share: int
    running_share: int
    wait: str
    subject_kind: int
    flags: int
    tasks: int


class SampleDecoder:
    """Give each record to its handler, in order, and then call `finish`.

    A damaged record raises KeyError, ValueError, struct.error or FormatError, and costs only itself.
    """

    def __init__(self, add: Callable[[Sample], None], thread_names: Mapping[int, str]) -> None:
        self._add = add
        self._thread_names = thread_names
        self._functions: dict[int, SampledFrame] = {}
        self._nodes: dict[int, tuple[int, SampledFrame | int]] = {}  # parent, and a frame or a count of them
        self._stacks: dict[int, _Stack] = {}
        self._states: dict[int, _State] = {}
        self._until_ns: dict[int, int] = {}  # of each thread's latest sample
        self._cpu_ns: dict[int, int] = {}  # version 1: each thread's CPU clock then
        self._slowed: tuple[int, int] | None = None  # by what, and since when

        self.latest_ns = 0  # the last look at the threads
        self.due_ns = 0  # when the next was due; 0 in version 1
        self.cores = 0.0  # 0 if unknown
        self.fault = ""  # why stacks could not be read
        self.lacks = 0
        self.gaps_ns = 0
        self.slowed_ns: Counter[int] = Counter()  # by cause
        self.longest_period_ns = 0
        self.running_ns = self.torn_ns = 0  # of the threads that have stacks
        self.handlers: dict[int, Callable[[int, int, bytes], None]] = {
            layout.FRAME: self._on_function,
            layout.STACK: self._on_version_1_stack,
            layout.SAMPLE: self._on_version_1_sample,
            layout.NODES: self._on_nodes,
            layout.STATE: self._on_state,
            layout.TICK: self._on_tick,
            layout.SAMPLING: self._on_sampling,
        }

    def finish(self, until_ns: int = 0) -> None:
        """Ends the samples at the last look, or at `until_ns` if nothing is known to have changed by then."""
        self._end_all(max(until_ns, self.latest_ns))

    def _on_function(self, thread: int, time_ns: int, body: bytes) -> None:
        key, first_line = bodies.FRAME.unpack_from(body)
        name, offset = bodies.text_at(body, bodies.FRAME.size)
        self._functions[key] = SampledFrame(name, bodies.text_at(body, offset)[0], first_line)

    def _on_version_1_stack(self, thread: int, time_ns: int, body: bytes) -> None:
        key, depth = bodies.STACK.unpack_from(body)
        function_keys = struct.unpack_from(f"<{depth}I", body, bodies.STACK.size)
        self._stacks[key] = _Stack(tuple(map(self._functions.__getitem__, function_keys)))

    def _on_version_1_sample(self, thread: int, time_ns: int, body: bytes) -> None:
        since_ns, until_ns, cpu_ns, key, _ = bodies.SAMPLE.unpack_from(body)
        self.latest_ns = max(self.latest_ns, until_ns)
        frames = self._stacks[key].frames
        ran_ns, self._cpu_ns[thread] = cpu_ns - self._cpu_ns.get(thread, cpu_ns), cpu_ns
        since_ns = max(since_ns, self._until_ns.get(thread, 0))
        if until_ns > since_ns:
            self._until_ns[thread] = until_ns
            self._add(Sample(thread, since_ns, until_ns, frames, min(max(ran_ns, 0), until_ns - since_ns)))

    def _on_nodes(self, thread: int, time_ns: int, body: bytes) -> None:
        for key, parent, function_key, line in bodies.NODE.iter_unpack(body):
            frame = SampledFrame(*self._functions[function_key][:3], line) if function_key else line
            self._nodes[key] = (parent, frame)

    def _stack_of(self, key: int) -> _Stack:
        if stack := self._stacks.get(key):
            return stack
        inner_first: list[SampledFrame] = []
        inside_cut = cut = 0
        node = key
        for _ in range(_MOST_DEPTH):
            if not node:
                break
            node, frame = self._nodes[node]
            if isinstance(frame, int):
                inside_cut, cut = len(inner_first), cut + frame
            else:
                inner_first.append(frame)
        else:
            raise ValueError("a stack has no outermost frame")
        if len(self._stacks) >= _MOST_KEPT_STACKS:
            self._stacks.clear()
        cut_at = len(inner_first) - inside_cut if cut else 0
        stack = self._stacks[key] = _Stack(tuple(reversed(inner_first)), cut_at, cut)
        return stack

    def _on_state(self, thread: int, time_ns: int, body: bytes) -> None:
        since_ns, subject, node, native, running, wait, kind, flags, tasks = bodies.STATE.unpack_from(body)
        self._end(thread, since_ns)
        if not flags & layout.HAS_ENDED:
            words = WAITS[wait] if wait < len(WAITS) else "other"
            running = min(running, layout.WHOLE_SHARE)
            stack = self._stack_of(node)
            self._states[thread] = _State(
                since_ns, subject, stack, native, running, words, kind, flags, tasks
            )

    def _on_tick(self, thread: int, time_ns: int, body: bytes) -> None:
        self.latest_ns, self.due_ns = bodies.TICK.unpack_from(body)

    def _on_sampling(self, thread: int, time_ns: int, body: bytes) -> None:
        since_ns, period_ns, millicores, begins_anew, slowed_by, lacks = bodies.SAMPLING.unpack_from(body)
        if begins_anew:
            self._end_all(self.latest_ns)
            if self.latest_ns and since_ns > self.due_ns:
                self.gaps_ns += since_ns - self.latest_ns
            for definitions in (self._functions, self._nodes, self._stacks):
                definitions.clear()
        self._end_slowing(since_ns)
        if slowed_by:
            self._slowed = (slowed_by, since_ns)
            self.longest_period_ns = max(self.longest_period_ns, period_ns)
        self.cores = millicores / 1000 or self.cores
        self.lacks |= lacks
        self.fault = bodies.text_at(body, bodies.SAMPLING.size)[0] or self.fault

    def _end_slowing(self, until_ns: int) -> None:
        if self._slowed:
            (cause, since_ns), self._slowed = self._slowed, None
            self.slowed_ns[cause] += max(until_ns - since_ns, 0)

    def _end_all(self, until_ns: int) -> None:
        self._end_slowing(until_ns)
        for thread in list(self._states):
            self._end(thread, until_ns)

    def _end(self, thread: int, until_ns: int) -> None:
        state = self._states.pop(thread, None)
        if state is None:
            return
        since_ns = max(state.since_ns, self._until_ns.get(thread, 0))
        if until_ns <= since_ns:
            return
        self._until_ns[thread] = until_ns
        running_ns = (until_ns - since_ns) * state.running_share // layout.WHOLE_SHARE
        is_torn = bool(state.flags & layout.IS_TORN)
        if state.stack.frames or is_torn:
            self.running_ns += running_ns
            self.torn_ns += running_ns * is_torn
        self._add(
            Sample(
                thread,
                since_ns,
                until_ns,
                state.stack.frames,
                running_ns,
                state.wait,
                self._subject(state),
                holds_gil=bool(state.flags & layout.HOLDS_GIL),
                is_native=bool(state.flags & layout.IS_NATIVE),
                native_ns=(until_ns - since_ns) * state.native_share // layout.WHOLE_SHARE,
                cut_at=state.stack.cut_at,
                cut=state.stack.cut,
                is_torn=is_torn,
                tasks=state.tasks,
                has_woken=bool(state.flags & layout.HAS_WOKEN),
            )
        )

    def _subject(self, state: _State) -> str:
        match state.subject_kind:
            case layout.SUBJECT_THREAD:
                return self._thread_names.get(state.subject) or f"thread {state.subject}"
            case layout.SUBJECT_ADDRESS:
                return f"lock {state.subject:#x}"
            case layout.SUBJECT_SEMAPHORE:
                return f"semaphore {state.subject}"
            case layout.SUBJECT_INODE:
                return f"{state.wait} {state.subject}"
            case layout.SUBJECT_PROCESS:
                return f"pid {state.subject}"
        return ""
