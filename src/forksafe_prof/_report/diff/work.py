"""Divides threads' time into each function's own work, its waits for others, and queueing.

Only the first says that a function changed. A wait follows from the work that it is for, and queueing for a
core or the GIL from whatever else runs.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from forksafe_prof._formats.conventions import TORN_STACK
from forksafe_prof._report import frames, model
from forksafe_prof._report.diff.amounts import Amount, Tally
from forksafe_prof._report.diff.runs import Run, Windows
from forksafe_prof._report.diff.sampling import Visits, sample_period_ns
from forksafe_prof._report.findings.finding import mostly_waits
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Coarse, Process, Thread, Totals
from forksafe_prof._report.path.activity import Activity, activity_of
from forksafe_prof._report.path.following import RUNNING, CriticalPath
from forksafe_prof._report.rows import Row
from forksafe_prof._report.stacks import Stack

# The kinds of time. A function's work is told twice: under the user's function, and under the innermost one.
WORK, INNERMOST, START_UP, WAIT, QUEUEING = "work", "innermost", "start-up", "wait", "queueing"

_OUTSIDE = Activity.SLEEP, Activity.SOCKET, Activity.PROGRAM
_TASK = frames.POOL_WORKER | frames.THREAD_TASK | frames.PRODUCE_BATCH
_SPINS = frames.COLLECTIVE | frames.GPU_SYNC
_STARTS = frames.IMPORT | frames.SPAWN | frames.POOL_START
_NATIVE_SHARE = 0.3
_LEAST_HELD_UP = 0.05  # of the job's time


class Part(NamedTuple):
    kind: str
    function: Function
    inner: Function | None = None  # for INNERMOST: the library's function that `function` had called


def owner_of(stack: Stack) -> Function:
    return stack.importing or stack.own or stack.function


def outside_waiters(run: Run) -> set[str]:
    """The names of the functions whose sleeps, sockets or child programs hold the job up.

    A heartbeat sleeps, and a parent polls, for as long as the run lasts. That is not their own time.
    """
    ends: defaultdict[str, float] = defaultdict(float)
    for charge in CriticalPath(run.job).charges:
        if charge.doing != RUNNING and charge.end.activity in _OUTSIDE:
            ends[owner_of(charge.end.stack).name] += charge.ns
        for link in charge.chain:
            if link.waiter.activity in _OUTSIDE:
                ends[owner_of(link.waiter.stack).name] -= charge.ns
    return {name for name, ns in ends.items() if ns > _LEAST_HELD_UP * run.job.duration_ns}


def _with_totals(thread: Thread, totals: Totals) -> Iterator[Row]:
    """Its states, but that those of the coarse stretch give way to the totals, which all end with it."""
    for stack, lines, wait, wall_ns, cpu_ns, native_ns in totals.rows:
        yield totals.until_ns - wall_ns, totals.until_ns, stack, cpu_ns, lines, native_ns, wait
    yield from (row for row in thread.states if row[0] >= totals.until_ns)


class Meter:
    """Measures the processes of one run."""

    def __init__(self, run: Run, same: dict[tuple[str, str], Function], outside_waiters: set[str]) -> None:
        self.period_ns = sample_period_ns(run.processes)
        # On a busy machine, the sampler comes late and lowers its rate.
        self._longest_period_ns = self.period_ns / max(1 - (run.others_share or 0), 0.1) ** 1.5
        self._same = same  # by name and file: what stands for a function in both runs
        self._outside_waiters = outside_waiters
        self._parts_of = cache(self._parts)

    def measure(self, process: Process, windows: Windows) -> tuple[dict[Part, Amount], dict[Stack, float]]:
        """Its time by part, and its work by stack."""
        tally, by_stack = Tally[Part](windows), defaultdict[Stack, float](float)
        variances: defaultdict[Part, float] = defaultdict(float)
        coarse = process.blurred or Coarse(0, -(2**80), 0)
        for thread in process.threads:
            visits, coarse_ns = Visits[Part](), defaultdict[Part, float](float)
            totals = thread.totals if windows.is_all else None
            until_ns = totals.until_ns if totals else coarse.end_ns
            period_ns = self._longest_period_ns if totals else coarse.period_ns
            for start_ns, end_ns, stack, cpu_ns, own_ns, kind in self._divide(thread, totals):
                if start_ns >= end_ns or not (parts := self._parts_of(stack)):
                    continue
                for index, ns in windows.clip(start_ns, end_ns):
                    share = ns / (end_ns - start_ns)
                    if own_ns:
                        by_stack[stack] += own_ns * share
                        for part in parts:
                            tally.add(part, index, own_ns * share, cpu_ns * share)
                    rest_ns = ns - own_ns * share
                    if rest_ns and thread is process.main:
                        tally.add(Part(kind, parts[0].function), index, rest_ns, 0)
                    if start_ns >= until_ns:
                        visits.add(parts if kind != WAIT else (), own_ns * share)
                    else:
                        for part in parts:
                            coarse_ns[part] += own_ns * share
            # Coarse samples and totals have no visits. At worst, each look finds a function by chance.
            for part, seen_ns in coarse_ns.items():
                elsewhere = max(1 - seen_ns / max(until_ns - process.start_ns, 1), 0)
                variances[part] += seen_ns * elsewhere * period_ns
            if process.source == model.SAMPLES:
                for part, variance in visits.variances(self.period_ns, self._longest_period_ns):
                    variances[part] += variance
        amounts = tally.amounts()
        for part, amount in amounts.items():
            amount.variance = max(amount.variance, variances[part])
        return amounts, by_stack

    def function(self, function: Function) -> Function:
        return self._same.get((function.name, function.file), function)

    def _parts(self, stack: Stack) -> tuple[Part, ...]:
        if not stack.own and Function(TORN_STACK) in stack.functions()[:1]:
            return ()  # whose time it is was lost with its callers, so it would read as a new function's
        owner, inner = self.function(owner_of(stack)), self.function(stack.function)
        if stack.marks & _STARTS:
            return (Part(START_UP, owner),)
        return (Part(WORK, owner), Part(INNERMOST, owner, inner)) if inner != owner else (Part(WORK, owner),)

    def _divide(
        self, thread: Thread, totals: Totals | None
    ) -> Iterator[tuple[int, int, Stack, int, int, str]]:
        """Start, end, stack, CPU time, own time, and whether the rest is a WAIT or QUEUEING."""
        # With no states, only a stack that hardly ever runs is known not to be queueing for a core.
        times = {} if thread.states or totals else thread.profile().times
        rows = _with_totals(thread, totals) if totals else thread.states or thread.segments
        for start_ns, end_ns, number, cpu_ns, *more in rows:
            stack, wall_ns = thread.stacks.all[number], end_ns - start_ns
            native_ns, wait = more[1:3] or (0, "other" if mostly_waits(times[stack]) else "core")
            activity = activity_of(stack, wait)
            if stack.marks & _SPINS:
                yield start_ns, end_ns, stack, 0, 0, WAIT
            elif wait in ("core", "gil"):
                yield start_ns, end_ns, stack, cpu_ns, cpu_ns, QUEUEING
            elif activity is Activity.LOCK and native_ns > _NATIVE_SHARE * wall_ns:
                yield start_ns, end_ns, stack, wall_ns, wall_ns, WORK
            elif activity is Activity.WORK or (activity in _OUTSIDE and self._holds_up(stack)):
                yield start_ns, end_ns, stack, cpu_ns, wall_ns, WORK
            else:
                yield start_ns, end_ns, stack, cpu_ns, cpu_ns, WAIT

    def _holds_up(self, stack: Stack) -> bool:
        return bool(stack.marks & _TASK) or owner_of(stack).name in self._outside_waiters
