"""The state of every thread at a bounded number of moments, which stand for the whole trace."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import model
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import WOKE, Coarse, Job, Process, Thread
from forksafe_prof._report.path.activity import Activity, activity_of
from forksafe_prof._report.path.groups import Group, Member
from forksafe_prof._report.rows import Row
from forksafe_prof._report.stacks import Stack

_MOST_MOMENTS = 2500  # a share's standard error is then under one point
_LEAST_MOMENTS = 100
_MOST_STATES = 100_000
_LEAST_STEP_NS = 2 * MS_NS
_GOLDEN_RATIO = 0.6180339887498949
_BUSY_SHARE = 0.3


@dataclass(slots=True, eq=False)
class State:
    """One thread, for as long as it did not change. That may reach out of the stretch that is reported on."""

    member: Member
    start_ns: int
    end_ns: int
    stack: Stack
    lines: Stack  # the same, by the lines that ran; the empty stack if the trace has none
    running: float  # the share of the stretch that it had a core. The rest went to `wait` and `activity`.
    native: float  # the cores that native threads used for it
    wait: str
    subject: str
    holds_gil: bool
    tasks: int
    woke_ns: int  # about when it last left its wait for a moment; `start_ns` if it never did
    activity: Activity
    # How much of it may really be other states, which coarse samples missed.
    blurred_ns: int = 0

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.start_ns

    @property
    def shown_ns(self) -> int:
        """Its part of the stretch that is reported on."""
        process = self.member.process
        return min(self.end_ns, process.end_ns) - max(self.start_ns, process.start_ns)

    @property
    def is_last(self) -> bool:
        """Whether it lasts until about the end of its process's recording."""
        return self.end_ns >= self.member.process.recorded[1] - self.length_ns // 20

    @property
    def keeps_waking(self) -> bool:
        """Whether it is really many waits, with too little work between them for a sample to find."""
        return self.woke_ns > self.end_ns - self.length_ns // 2

    @property
    def waits_privately(self) -> bool:
        """Whether it waits for a lock that only threads of its own process can hold."""
        return self.subject.startswith("lock ")

    @property
    def site(self) -> tuple[Group, Stack, Stack]:
        """Threads that wait at one site wait for the same reason."""
        return self.member.group, self.stack, self.lines

    @property
    def function(self) -> Function:
        """A library's time goes to the user's function that called it, which is the one they can change."""
        return _owner(self.stack)

    @property
    def line(self) -> Function | None:
        """The line that was running in `function`."""
        return _owner(self.lines) if self.lines.parent else None


def _owner(stack: Stack) -> Function:
    return stack.users_frame() or stack.function


@dataclass(slots=True, eq=False)
class Moment:
    index: int
    time_ns: int
    states: dict[Group, list[State]] = field(default_factory=dict)
    # By host, native threads included: how many threads had a core or wanted one.
    wanted: dict[str, float] = field(default_factory=dict)
    wanted_by_native: dict[str, float] = field(default_factory=dict)

    def all_states(self) -> Iterator[State]:
        return (state for states in self.states.values() for state in states)


def moments_of(job: Job, groups: list[Group]) -> list[Moment]:
    """Each stands for an equal part of the job's time. They are uneven, so no loop is in step with them."""
    members = [member for group in groups for member in group.members]
    if not members or job.duration_ns <= 0:
        return []
    threads = max(sum(member.end_ns - member.start_ns for member in members) / job.duration_ns, 1)
    count = min(_MOST_MOMENTS, int(_MOST_STATES / threads), job.duration_ns // _LEAST_STEP_NS)
    count = max(count, _LEAST_MOMENTS)
    times = [job.start_ns + int((n + n * _GOLDEN_RATIO % 1) * job.duration_ns / count) for n in range(count)]
    moments = [Moment(index, time_ns) for index, time_ns in enumerate(times)]

    def covering(process: Process, thread: Thread) -> Iterator[tuple[Row, list[Moment]]]:
        first, last = bisect_left(times, process.start_ns), bisect_left(times, process.end_ns)
        for row in _rows_of(process.whole or process, thread.whole or thread) if first < last else ():
            if times[first] < row[1]:
                first = bisect_left(times, row[0], first, last)
                end = bisect_left(times, row[1], first, last)
                if first < end:
                    yield row, moments[first:end]
                if (first := end) == last:
                    return

    for member in members:
        host = member.process.host
        for row, covered in covering(member.process, member.thread):
            state = _state_of(job, member, row)
            for moment in covered:
                moment.states.setdefault(member.group, []).append(state)
                _add(moment.wanted, host, 1 if state.wait == "core" else state.running)
    for process in job.processes:
        for row, covered in (
            found for thread in process.native_threads for found in covering(process, thread)
        ):
            running = row[3] / (row[1] - row[0])
            for moment in covered:
                for counts in (moment.wanted, moment.wanted_by_native):
                    _add(counts, process.host, 1 if row[model.WAIT] == "core" else running)
    return moments


def _rows_of(process: Process, thread: Thread) -> Iterable[Row]:
    if not (process.coarse and thread.states):
        return thread.states or thread.segments
    return _across_coarse(thread.states, process.coarse)


def _across_coarse(states: Iterable[Row], coarse: Coarse) -> Iterator[Row]:
    """A wait that goes on past the end of the coarse samples is one state.

    A coarse state in which the thread woke may be any number of visits, so only its part since the last wake
    is known to be one wait. The exception is a wait whose finely sampled part keeps waking too.
    """
    before: Row = ()
    for row in chain(states, [()]):
        if before and before[0] < coarse.end_ns:
            goes_on = bool(row) and _continues(before, row, coarse)
            woke_ns = min(before[WOKE], before[1] - 1)
            if before[0] < woke_ns and not (goes_on and row[WOKE] > row[0]):
                yield _part(before, before[0], woke_ns, woke_ns)
                before = _part(before, woke_ns, before[1], woke_ns)
            if goes_on:
                woke_ns = row[WOKE] if row[WOKE] > row[0] else before[0]
                cpu_ns, native_ns = before[3] + row[3], before[5] + row[5]
                yield before[0], row[1], row[2], cpu_ns, row[4], native_ns, *row[6:WOKE], woke_ns
                before = ()
                continue
        if before:
            yield before
        before = row


def _continues(before: Row, row: Row, coarse: Coarse) -> bool:
    is_same = before[2] == row[2] and before[4] == row[4] and before[6:8] == row[6:8]
    return bool(is_same and row[1] > coarse.end_ns and row[0] - before[1] < coarse.period_ns)


def _part(row: Row, start_ns: int, end_ns: int, woke_ns: int) -> Row:
    cpu_ns, native_ns = (ns * (end_ns - start_ns) // (row[1] - row[0]) for ns in (row[3], row[5]))
    return start_ns, end_ns, row[2], cpu_ns, row[4], native_ns, *row[6:WOKE], woke_ns


def _blurred_ns(process: Process, start_ns: int, end_ns: int, woke_ns: int) -> int:
    coarse = (process.whole or process).coarse
    if not coarse or start_ns >= coarse.end_ns:
        return 0
    is_many = start_ns < woke_ns <= coarse.end_ns
    return end_ns - start_ns if is_many else min(2 * coarse.period_ns, end_ns - start_ns)


def _add(counts: dict[str, float], host: str, amount: float) -> None:
    counts[host] = counts.get(host, 0) + amount


def _state_of(job: Job, member: Member, row: Row) -> State:
    start_ns, end_ns, number, cpu_ns, *more = row
    lines, native_ns, wait, subject, holds_gil, tasks, woke_ns = more or (
        0,
        0,
        "other",
        "",
        False,
        0,
        start_ns,
    )
    stack, length_ns = job.stacks.all[number], end_ns - start_ns
    running, native = cpu_ns / length_ns, native_ns / length_ns
    activity = activity_of(stack, wait)
    is_working = native > _BUSY_SHARE if activity is Activity.LOCK else False
    if is_working or (wait == "other" and running > _BUSY_SHARE and member.thread.has_cpu_clock):
        activity = Activity.WORK
    lines_stack = job.line_stacks.all[lines]
    return State(
        member,
        start_ns,
        end_ns,
        stack,
        lines_stack,
        running,
        native,
        wait,
        subject,
        holds_gil,
        tasks,
        woke_ns,
        activity,
        _blurred_ns(member.process, start_ns, end_ns, woke_ns),
    )
