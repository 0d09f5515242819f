"""Decodes one worker's sample records, of either version."""

import struct
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Protocol

from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.layout import HAS_ENDED, HAS_WOKEN, HOLDS_GIL, IS_NATIVE, IS_TORN, WHOLE_SHARE
from forksafe_prof._spool.sample import (
    NO_STACK,
    WAITS,
    Coarse,
    Function,
    Sample,
    SampledStack,
    StackTree,
    Total,
)

_WAIT_WORDS = WAITS + ("other",) * (256 - len(WAITS))  # a later release may know more
_new = tuple.__new__  # three times as quick as a NamedTuple's constructor


class CoarseListener(Protocol):
    def begin_coarse(self, coarse: Coarse) -> None: ...

    def add_totals(self, tid: int, totals: list[Total]) -> None: ...


class SampleDecoder:
    """Give each record to its handler, in order, and then call `finish`.

    A damaged record raises KeyError, ValueError, struct.error or FormatError, and costs only itself.
    """

    def __init__(
        self,
        add: Callable[[Sample], None],
        thread_names: Mapping[int, str],
        tree: StackTree | None = None,
        listener: CoarseListener | None = None,
    ) -> None:
        self._add = add
        self._thread_names = thread_names
        self._tree = StackTree() if tree is None else tree
        self._listener = listener
        self._functions: dict[int, Function | None] = {0: None}
        self._stacks: dict[int, SampledStack] = {0: NO_STACK}
        self._states: dict[int, tuple[SampledStack, tuple[int, ...]]] = {}  # with the row of `bodies.STATE`
        self._coarse_until_ns = 0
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
            layout.COARSE: self._on_coarse,
            layout.TOTALS: self._on_totals,
        }

    def finish(self, until_ns: int = 0) -> None:
        """Ends the samples at the last look, or at `until_ns` if nothing is known to have changed by then."""
        self._end_all(max(until_ns, self.latest_ns))

    def _on_function(self, thread: int, time_ns: int, body: bytes) -> None:
        key, first_line = bodies.FRAME.unpack_from(body)
        name, offset = bodies.text_at(body, bodies.FRAME.size)
        self._functions[key] = (name, bodies.text_at(body, offset)[0], first_line)

    def _on_version_1_stack(self, thread: int, time_ns: int, body: bytes) -> None:
        key, depth = bodies.STACK.unpack_from(body)
        function_keys = struct.unpack_from(f"<{depth}I", body, bodies.STACK.size)
        self._stacks[key] = self._tree.stack_of((self._functions[function], 0) for function in function_keys)

    def _on_version_1_sample(self, thread: int, time_ns: int, body: bytes) -> None:
        since_ns, until_ns, cpu_ns, key, _ = bodies.SAMPLE.unpack_from(body)
        self.latest_ns = max(self.latest_ns, until_ns)
        stack = self._stacks[key]
        ran_ns, self._cpu_ns[thread] = cpu_ns - self._cpu_ns.get(thread, cpu_ns), cpu_ns
        since_ns = max(since_ns, self._until_ns.get(thread, 0))
        if until_ns > since_ns:
            self._until_ns[thread] = until_ns
            self._add(Sample(thread, since_ns, until_ns, stack, min(max(ran_ns, 0), until_ns - since_ns)))

    def _on_nodes(self, thread: int, time_ns: int, body: bytes) -> None:
        tree, stacks, functions = self._tree, self._stacks, self._functions
        for key, parent, function, line in bodies.NODE.iter_unpack(body):
            stacks[key] = tree[stacks[parent], functions[function], line]

    def _on_state(self, thread: int, time_ns: int, body: bytes) -> None:
        since_ns, _, node, _, _, _, _, flags, _ = state = bodies.STATE.unpack_from(body)
        self._end(thread, since_ns)
        if not flags & HAS_ENDED:
            self._states[thread] = self._stacks[node], state

    def _on_coarse(self, thread: int, time_ns: int, body: bytes) -> None:
        since_ns, until_ns, period_ns, gaps_ns, longest_ns, *slowed_ns = bodies.COARSE.unpack_from(body)
        self._coarse_until_ns = until_ns
        self.gaps_ns += gaps_ns
        self.longest_period_ns = max(self.longest_period_ns, longest_ns)
        self.slowed_ns.update(dict(enumerate(slowed_ns, layout.SLOWED_BY_LOAD)))
        if self._listener:
            self._listener.begin_coarse(Coarse(since_ns, until_ns, period_ns))

    def _on_totals(self, thread: int, time_ns: int, body: bytes) -> None:
        stacks, totals = self._stacks, []
        for node, wait, flags, wall_ns, running_ns, native_ns in bodies.TOTAL.iter_unpack(body):
            totals.append((stacks[node], wait, flags, wall_ns, running_ns, native_ns))
            if flags & IS_TORN:
                self.torn_ns += running_ns
            if node or flags & IS_TORN:
                self.running_ns += running_ns
        if self._listener:
            self._listener.add_totals(thread, totals)

    def _on_tick(self, thread: int, time_ns: int, body: bytes) -> None:
        self.latest_ns, self.due_ns = bodies.TICK.unpack_from(body)

    def _on_sampling(self, thread: int, time_ns: int, body: bytes) -> None:
        since_ns, period_ns, millicores, begins_anew, slowed_by, lacks = bodies.SAMPLING.unpack_from(body)
        if begins_anew:
            self._end_all(self.latest_ns)
            if self.latest_ns and since_ns > self.due_ns:
                self.gaps_ns += since_ns - self.latest_ns
            self._functions, self._stacks = {0: None}, {0: NO_STACK}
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
        stack, (since_ns, subject, _, native, running, wait, kind, flags, tasks) = state
        if since_ns < (earliest_ns := self._until_ns.get(thread, 0)):
            since_ns = earliest_ns
        if until_ns <= since_ns:
            return
        self._until_ns[thread] = until_ns
        wall_ns = until_ns - since_ns
        running_ns = wall_ns if running >= WHOLE_SHARE else wall_ns * running // WHOLE_SHARE
        is_torn = flags & IS_TORN != 0
        if (stack.depth or is_torn) and since_ns >= self._coarse_until_ns:
            self.running_ns += running_ns
            if is_torn:
                self.torn_ns += running_ns
        fields = (
            thread,
            since_ns,
            until_ns,
            stack,
            running_ns,
            _WAIT_WORDS[wait],
            self._subject(kind, subject, _WAIT_WORDS[wait]) if kind else "",
            flags & HOLDS_GIL != 0,
            flags & IS_NATIVE != 0,
            native and wall_ns * native // WHOLE_SHARE,
            is_torn,
            tasks,
            flags & HAS_WOKEN != 0,
        )
        self._add(_new(Sample, fields))

    def _subject(self, kind: int, subject: int, wait: str) -> str:
        match kind:
            case layout.SUBJECT_THREAD:
                return self._thread_names.get(subject) or f"thread {subject}"
            case layout.SUBJECT_ADDRESS:
                return f"lock {subject:#x}"
            case layout.SUBJECT_SEMAPHORE:
                return f"semaphore {subject}"
            case layout.SUBJECT_INODE:
                return f"{wait} {subject}"
            case layout.SUBJECT_PROCESS:
                return f"pid {subject}"
        return ""
