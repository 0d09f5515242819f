"""Turns a sampler's older records into coarse samples, and the totals of all that they stand for."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator

from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.units import NEVER_NS
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.segments import Record
from forksafe_prof._thinning import totals
from forksafe_prof._thinning.moments import Cells
from forksafe_prof._thinning.stack_tree import Definitions, StackTree, in_records
from forksafe_prof._thinning.threads import FLAGS, NODE, CoarseThread, State, fold_ended

_TOTALLED_FLAGS = layout.IS_NATIVE | layout.IS_TORN
_MOST_UNREADABLE = 100
_UNREADABLE = 0  # no record has this type, so the export counts each one that stands for a damaged record


def _text(text: str) -> bytes:
    data = text.encode()
    return bodies.U32.pack(len(data)) + data


class SampleThinner:
    """Of one worker. Give it the records that it made last time, if any, and then those that follow them.

    Coarse samples are thinned by the same steps as any others, but add nothing to the totals.
    """

    def __init__(self, cells: Cells, worker: str) -> None:
        self.cells = cells
        self._main_tid, self._born_ns = layout.split_worker_id(worker)
        self._tree = StackTree()
        self._definitions = Definitions(self._tree)
        self._threads: defaultdict[int, CoarseThread] = defaultdict(CoarseThread)
        self._facts: dict[bytes, Record] = {}  # the process's fields
        self._unreadable = 0
        self._first_ns = self._since_ns = NEVER_NS
        self._totalled_ns = 0  # the totals already have the time until then
        self._latest_ns = self._due_ns = 0
        self._gaps_ns = self._longest_period_ns = 0
        self._slowed_ns = [0] * 4  # by cause, from 1
        self._sampling = (0, 0, 0, 0)  # since when, the period, millicores, and what slows it
        self._lacks, self._fault = 0, ""
        self._handlers = {
            layout.FRAME: lambda tid, body: self._definitions.add_frame(body),
            layout.NODES: lambda tid, body: self._definitions.add_nodes(body),
            layout.THREAD: self._on_name,
            layout.SAMPLING: self._on_sampling,
            layout.COARSE: self._on_coarse,
            layout.TOTALS: self._on_totals,
        }

    @property
    def state_count(self) -> int:
        return sum(len(thread.runs) for thread in self._threads.values())

    def take(self, records: Iterable[Record]) -> None:
        threads, end = self._threads, self._end_state
        unpack_state, unpack_tick = bodies.STATE.unpack_from, bodies.TICK.unpack_from
        for record in records:
            kind, tid, time_ns, body = record
            try:
                if kind == layout.STATE:
                    state, thread = unpack_state(body), threads[tid]
                    if thread.current:
                        end(thread, state[0])
                    elif state[0] < self._since_ns:
                        self._since_ns = state[0]
                    if not state[FLAGS] & layout.HAS_ENDED:
                        thread.current = state
                    continue
                if kind == layout.TICK:
                    self._latest_ns, self._due_ns = unpack_tick(body)
                    continue
                self._first_ns = min(self._first_ns, time_ns)
                if kind == layout.PROCESS:
                    self._facts[body] = record
                else:
                    self._handlers[kind](tid, body)
            except (KeyError, ValueError, struct.error, FormatError):
                self._unreadable += 1
        fold_ended(threads, self._main_tid, self._latest_ns)

    @property
    def total_count(self) -> int:
        return sum(len(thread.totals) for thread in self._threads.values())

    @property
    def can_coarsen(self) -> bool:
        return self.cells.period_ns < self._latest_ns - self._since_ns

    def end_recording(self) -> None:
        """The records that come next are those of a worker that began after this one had ended."""
        self._end_all(self._latest_ns)
        self._latest_ns = 0
        self._definitions = Definitions(self._tree)

    def coarsen(self) -> None:
        self.cells = self.cells.doubled()
        for thread in self._threads.values():
            thread.coarsen(self.cells)

    def _end_state(self, thread: CoarseThread, until_ns: int) -> None:
        state, thread.current = thread.current, None
        assert state
        since_ns, _, key, native, running, wait, _, flags, _ = state
        if since_ns < thread.since_ns:
            since_ns = thread.since_ns
        if until_ns <= since_ns:
            return
        thread.since_ns = until_ns
        node = self._definitions.nodes[key]
        if until_ns > self._totalled_ns:
            wall_ns = until_ns - since_ns
            sums = thread.totals.get(row := (node, wait, flags & _TOTALLED_FLAGS))
            if sums is None:
                sums = thread.totals[row] = [0, 0, 0]
            sums[0] += wall_ns
            sums[1] += wall_ns * running
            sums[2] += wall_ns * native
        if until_ns > thread.moment_ns or since_ns == thread.still_ns:
            thread.take(since_ns, until_ns, (*state[:NODE], node, *state[NODE + 1 :]), self.cells)

    def _end_all(self, until_ns: int) -> None:
        for thread in self._threads.values():
            try:
                if thread.current:
                    self._end_state(thread, until_ns)
            except (KeyError, ValueError):
                self._unreadable += 1
        self._end_slowing(until_ns)

    def _end_slowing(self, until_ns: int) -> None:
        since_ns, period_ns, millicores, cause = self._sampling
        if 0 < cause <= len(self._slowed_ns):
            self._slowed_ns[cause - 1] += max(until_ns - since_ns, 0)
            self._longest_period_ns = max(self._longest_period_ns, period_ns)
        self._sampling = until_ns, period_ns, millicores, 0

    def _on_name(self, tid: int, body: bytes) -> None:
        (name, is_kernels, folded), thread = bodies.thread_at(body), self._threads[tid]
        thread.folded += folded
        if thread.is_named_by_kernel or not is_kernels:
            thread.name, thread.is_named_by_kernel = name, is_kernels

    def _on_sampling(self, tid: int, body: bytes) -> None:
        since_ns, period_ns, millicores, begins_anew, cause, lacks = bodies.SAMPLING.unpack_from(body)
        if begins_anew:
            self._end_all(self._latest_ns)
            if self._latest_ns and since_ns > self._due_ns:
                self._gaps_ns += since_ns - self._latest_ns
            self._definitions = Definitions(self._tree)
        self._end_slowing(since_ns)
        self._sampling = since_ns, period_ns, millicores or self._sampling[2], cause
        self._lacks |= lacks
        self._fault = bodies.text_at(body, bodies.SAMPLING.size)[0] or self._fault

    def _on_coarse(self, tid: int, body: bytes) -> None:
        since_ns, self._totalled_ns, _, gaps_ns, longest_ns, *slowed_ns = bodies.COARSE.unpack_from(body)
        self._since_ns = min(self._since_ns, since_ns)
        self._gaps_ns += gaps_ns
        self._longest_period_ns = max(self._longest_period_ns, longest_ns)
        self._slowed_ns = [a + b for a, b in zip(self._slowed_ns, slowed_ns, strict=True)]

    def _on_totals(self, tid: int, body: bytes) -> None:
        nodes, whole = self._definitions.nodes, layout.WHOLE_SHARE
        rows = (
            ((nodes[key], wait, flags), [wall_ns, cpu_ns * whole, native_ns * whole])
            for key, wait, flags, wall_ns, cpu_ns, native_ns in bodies.TOTAL.iter_unpack(body)
        )
        totals.add(self._threads[tid].totals, rows)

    def finish(self, most_totals: int) -> tuple[list[Record], int]:
        """The coarse records, with what the sampler's next ones rely on; and when the coarse stretch ends."""
        threads, sampling = self._threads, self._sampling
        current = {tid: thread.current for tid, thread in threads.items() if thread.current}
        times_ns = [state[0] for state in current.values()] + [thread.since_ns for thread in threads.values()]
        self._first_ns = self._born_ns if self._first_ns == NEVER_NS else self._first_ns
        until_ns = max(self._first_ns, self._latest_ns, self._totalled_ns, *times_ns)
        self._end_all(until_ns)
        totals.limit([thread.totals for thread in threads.values()], most_totals, list(self._tree.numbers))
        coarse = [*self._facts.values(), *self._coarse_records(until_ns)]
        coarse += [(_UNREADABLE, 0, until_ns, b"")] * min(self._unreadable, _MOST_UNREADABLE)
        return [*coarse, *self._resuming_records(until_ns, sampling, current)], until_ns

    def _coarse_records(self, until_ns: int) -> Iterator[Record]:
        threads, since_ns = self._threads, min(self._since_ns, until_ns)
        time_ns = self._first_ns  # the export dates the recording by its records
        facts = self.cells.period_ns, self._gaps_ns, self._longest_period_ns, *self._slowed_ns
        yield layout.COARSE, 0, time_ns, bodies.COARSE.pack(since_ns, until_ns, *facts)
        used = {key[0] for thread in threads.values() for key in thread.totals}
        used.update(run[2][NODE] for thread in threads.values() for run in thread.runs)
        yield from self._tree.records(used, time_ns)
        for tid, thread in threads.items():
            if thread.name or thread.folded:
                facts_of_thread = bytes([thread.is_named_by_kernel]) + bodies.U32.pack(thread.folded)
                yield layout.THREAD, tid, time_ns, _text(thread.name) + facts_of_thread
        pack, whole = bodies.TOTAL.pack, layout.WHOLE_SHARE
        for tid, thread in threads.items():
            rows = [
                pack(*key, wall_ns, min(cpu // whole, wall_ns), native // whole)
                for key, (wall_ns, cpu, native) in thread.totals.items()
            ]
            yield from in_records(layout.TOTALS, tid, time_ns, rows)
            for state in thread.states(since_ns, until_ns, self.cells):
                yield layout.STATE, tid, time_ns, bodies.STATE.pack(*state)

    def _resuming_records(
        self, until_ns: int, sampling: tuple[int, int, int, int], current: dict[int, State]
    ) -> Iterator[Record]:
        _, period_ns, millicores, cause = sampling
        yield layout.TICK, 0, until_ns, bodies.TICK.pack(until_ns, max(self._due_ns, until_ns))
        anew = bodies.SAMPLING.pack(until_ns, period_ns, millicores, True, cause, self._lacks)
        yield layout.SAMPLING, 0, until_ns, anew + _text(self._fault)
        yield from self._definitions.records(until_ns)
        for tid, state in current.items():
            yield layout.STATE, tid, until_ns, bodies.STATE.pack(*self._threads[tid].resumed(state, until_ns))
