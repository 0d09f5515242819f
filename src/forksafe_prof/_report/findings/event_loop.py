"""A coroutine or greenlet that keeps its event loop from every other."""

from collections.abc import Iterator
from functools import cache

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.findings import chains
from forksafe_prof._report.findings.finding import Finding, duration
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.following import RUNNING, Charge, CriticalPath, split, total_ns
from forksafe_prof._report.path.groups import Member
from forksafe_prof._report.path.moments import State
from forksafe_prof._report.stacks import Stack

_LONG_NS = 50 * MS_NS  # computing for less at a time is what a loop is for
_LOOP_FOLDERS = ("/asyncio/", "/uvloop/", "/gevent/")


def find(path: CriticalPath) -> Iterator[Finding]:
    holders = {c: state for c in path.charges if (state := next(filter(_holds_a_loop, c.states()), None))}
    blocked = [charge for charge in holders if not _computes(charge, holders[charge])]
    longest_ns = 0
    computing = (charge for charge in holders if _computes(charge, holders[charge]))
    for member, charges in split(computing, lambda charge: holders[charge].member).items():
        # Moments that are far apart do not show whether it awaited in between.
        is_dense = path.moment_ns <= _LONG_NS / 2 and not member.process.blurred
        runs = path.intervals_of(charges) if is_dense else _runs(member)
        long = [run for run in runs if run[1] - run[0] >= _LONG_NS]
        longest_ns = max([longest_ns, *(end - start for start, end in long)])
        moments = path.moments_in(long)
        blocked += (charge for charge in charges if charge.moment in moments)
        if coarse := member.process.blurred:
            # There, a function is taken to keep the loop if it mostly does so where that can be seen.
            for found in split(charges, lambda charge: holders[charge].function).values():
                fine = [
                    charge.moment in moments for charge in found if charge.moment.time_ns >= coarse.end_ns
                ]
                if sum(fine) > len(fine) / 2:
                    blocked += (charge for charge in found if charge.moment.time_ns < coarse.end_ns)
    # With one task, nothing else would have run meanwhile.
    cost_ns = sum(c.ns * (1 - 1 / holders[c].tasks if holders[c].tasks else 1) for c in blocked)
    if not chains.is_costly(path, cost_ns):
        return
    function, charges = next(iter(split(blocked, lambda charge: holders[charge].function).items()))
    doing = chains.usual_doing(charges)
    title = (
        f"The event loop is blocked for {chains.share_of_time(path, total_ns(blocked))}: "
        f"{function} {doing} and does not await"
    )
    advice = (
        f"Run {function.name} in a process pool by loop.run_in_executor(), or make it cheaper."
        if doing == "computes"
        else f"Await an asynchronous call in {function.name}, or run it by asyncio.to_thread()."
    )
    finding = chains.finding_of("blocked-loop", title, cost_ns, charges, advice)
    finding.function = function
    finding.hot_line = next(iter(split(charges, lambda charge: holders[charge].line)), None)
    if tasks := max(holders[charge].tasks for charge in charges):
        finding.evidence.append(f"up to {tasks - 1:,} other tasks could not run meanwhile")
    if doing == "computes":
        finding.evidence.append(f"it kept the loop for up to {duration(longest_ns)} at a time")
    yield finding


def _computes(charge: Charge, holder: State) -> bool:
    return holder.activity is Activity.GIL or (holder is charge.end and charge.doing in (RUNNING, "core"))


def _runs(member: Member) -> Iterator[Interval]:
    """When it kept the loop, as far as its samples are fine."""
    thread, rows, holds = member.thread, member.process.fine_rows(member.thread), cache(_is_in_a_task)
    return intervals.union(
        row for row in rows if holds(thread.stacks.all[row[2]], row[model.TASKS] if thread.states else 0)
    )


def _holds_a_loop(state: State) -> bool:
    return _is_in_a_task(state.stack, state.tasks)


def _is_in_a_task(stack: Stack, tasks: int) -> bool:
    """True in the user's code, or in what it called, inside a loop that has other tasks or may have."""
    if stack.marks & frames.AWAIT or not (tasks > 1 if tasks else stack.marks & frames.LOOP_CALLBACK):
        return False
    while stack.parent and not any(folder in stack.function.file for folder in _LOOP_FOLDERS):
        if stack.function.is_own_code():
            return True
        stack = stack.parent
    return False
