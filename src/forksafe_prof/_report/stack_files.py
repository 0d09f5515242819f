"""Chooses and names the stacks that --speedscope and --collapsed write."""

import os
from collections.abc import Callable, Iterator
from itertools import groupby

from forksafe_prof._formats import collapsed, speedscope
from forksafe_prof._report import intervals, stretch
from forksafe_prof._report.model import Job, Process, Thread
from forksafe_prof._report.roles import roles_of
from forksafe_prof._report.stacks import Stack, combined

Write = Callable[[bytes], object]


def write_collapsed(job: Job, write: Write) -> None:
    """Each role is the outermost frame of its stacks."""
    for role in roles_of(job):
        profile = combined(thread.profile() for process in role.processes for thread in process.threads)
        stacks = (
            ((role.name, *map(str, stack.functions())), time.wall_ns) for stack, time in profile.times.items()
        )
        collapsed.write_stacks(write, stacks)


def write_speedscope(job: Job, write: Write) -> None:
    """A profile for each thread."""
    profiles = (_profile_of(job, process, thread) for process in job.processes for thread in process.threads)
    name = os.path.basename(job.files[0]) + (f", {stretch.in_words(job)}" if job.whole else "")
    speedscope.write_profiles(write, name, profiles)


def _profile_of(job: Job, process: Process, thread: Thread) -> speedscope.SpeedscopeProfile:
    """Where the trace has lines, a frame's `line` is the one that was running."""

    def stretches() -> Iterator[tuple[Stack, int]]:
        if not thread.states:
            return ((job.stacks.all[number], end - start) for start, end, number, _ in thread.segments)
        by_stack = groupby(
            thread.states, lambda row: job.line_stacks.all[row[4]] if row[4] else job.stacks.all[row[2]]
        )
        return ((stack, intervals.length(rows)) for stack, rows in by_stack)

    return speedscope.SpeedscopeProfile(
        name=f"{job.name_of(process)} (pid {process.pid}) {thread.name}",
        stacks=(stack.functions() for stack, _ in stretches()),
        weights_ns=(ns for _, ns in stretches()),
        total_ns=intervals.length(thread.segments),
    )
