"""The state of every thread at a bounded number of moments, which stand for the whole trace."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import model
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Job, Thread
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
    """One thread, over a stretch in which it did not change."""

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

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.start_ns

    @property
    def is_last(self) -> bool:
        """Whether it lasts until about the end of its process's recording."""
        return self.end_ns >= self.member.process.end_ns - self.length_ns // 20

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

    def covering(thread: Thread) -> Iterator[tuple[Row, list[Moment]]]:
        first = 0
        for row in thread.states or thread.segments:
            if times[first] < row[1]:
                first = bisect_left(times, row[0], first)
                end = bisect_left(times, row[1], first)
                if first < end:
                    yield row, moments[first:end]
                if (first := end) == count:
                    return

    for member in members:
        host = member.process.host
        for row, covered in covering(member.thread):
            state = _state_of(job, member, row)
            for moment in covered:
                moment.states.setdefault(member.group, []).append(state)
                _add(moment.wanted, host, 1 if state.wait == "core" else state.running)
    for process in job.processes:
        for row, covered in (found for thread in process.native_threads for found in covering(thread)):
            running = row[3] / (row[1] - row[0])
            for moment in covered:
                for counts in (moment.wanted, moment.wanted_by_native):
                    _add(counts, process.host, 1 if row[model.WAIT] == "core" else running)
    return moments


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
    )
