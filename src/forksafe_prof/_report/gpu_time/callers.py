"""Finds the Python stack behind each launch.

Exact calls tell it. Samples mostly miss it: a launch takes microseconds, and the next sample may find the
thread anywhere, as in a wait for that very kernel. But a sample that falls inside the launching operator does
tell it, and a loop makes the same launches again and again. So those samples stand for all like launches.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from forksafe_prof._report import frames, model
from forksafe_prof._report.gpu_time.launches import Launch
from forksafe_prof._report.model import LINE_STACK, Job, Process, Thread
from forksafe_prof._report.rows import Rows
from forksafe_prof._report.stacks import Stack

_LEAST_SIGHTINGS = 3  # to stand for other launches
_MOST_KINDS = 100_000


class Caller(NamedTuple):
    launch: Launch
    stack: Stack | None  # by lines where the trace has those, and else by functions
    share: float = 1  # of the launch's time
    is_near: bool = False  # it is only what the next sample found


def callers_of(job: Job, process: Process | None, launches: Rows) -> Iterator[Caller]:
    """The shares of each launch add up to 1."""
    is_sampled = process is not None and process.source == model.SAMPLES
    sightings: defaultdict[object, Counter[Stack]] = defaultdict(Counter)
    for launch, stack, is_seen in _with_stacks(job, process, launches) if is_sampled else ():
        if stack and is_seen and len(sightings) < _MOST_KINDS:
            sightings[_kind_of(launch)][stack] += 1
    for launch, stack, _ in _with_stacks(job, process, launches):
        seen = sightings.get(_kind_of(launch), Counter())
        if launch.callers:
            yield Caller(launch, job.line_stacks.all[launch.callers])
        elif not is_sampled or stack in seen:
            yield Caller(launch, stack)
        elif (count := seen.total()) >= _LEAST_SIGHTINGS:
            yield from (Caller(launch, other, times / count) for other, times in seen.items())
        else:
            yield Caller(launch, stack, is_near=True)


def _kind_of(launch: Launch) -> object:
    return launch.thread, launch.is_backward, launch.span, launch.operator, launch.shapes, launch.work


def _with_stacks(
    job: Job, process: Process | None, rows: Rows
) -> Iterator[tuple[Launch, Stack | None, bool]]:
    """Each with the stack that the trace gives for its time, and whether a sample fell inside it."""
    has_stacks = process is not None and process.source != model.OPERATORS
    threads = {thread.key: thread for thread in process.threads} if process and has_stacks else {}
    for key, launches in groupby(map(Launch._make, rows), key=attrgetter("thread")):
        stretches = iter(_stretches(job, threads[key]) if key in threads else ())
        if process and (coarse := process.blurred):  # such a sample says nothing of a launch
            stretches = (stretch for stretch in stretches if stretch[1] > coarse.end_ns)
        stretch = next(stretches, None)
        for launch in launches:
            while stretch and stretch[1] <= launch.start_ns:
                stretch = next(stretches, None)
            mark = frames.BACKWARD if launch.is_backward else 0
            if not stretch or stretch[0] > launch.start_ns or stretch[2].marks & mark != mark:
                yield launch, None, False
            else:  # a sample stands for the time before it, so a stretch ends where one was taken
                yield launch, stretch[2], stretch[1] <= launch.end_ns


def _stretches(job: Job, thread: Thread) -> Iterable[tuple[int, int, Stack]]:
    if thread.states:
        return ((row[0], row[1], job.line_stacks.all[row[LINE_STACK]]) for row in thread.states)
    return ((row[0], row[1], job.stacks.all[row[2]]) for row in thread.segments)
