"""What can still be told of a trace whose old part has coarse samples, or has lost its short events.

Shares of time hold everywhere. Whatever needs every event or a fine sample is taken from the *recent*
stretch, which follows all that was thinned.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from weakref import WeakKeyDictionary

from forksafe_prof._base.units import MS_NS
from forksafe_prof._formats.conventions import (
    CALL_CATEGORIES,
    OPERATOR_CATEGORIES,
    SPAN_CATEGORY,
    WORK_CATEGORIES,
)
from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.clipping import clip
from forksafe_prof._report.frames import Function
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job, LeftOut, Process
from forksafe_prof._report.rows import Rows

STEP_NAME = "ProfilerStep"  # under which all steps that were left out are counted
OTHER_NAMES = "(other)"  # and those of a category whose names were too many to keep

_OF_A_LOOP = frames.WAIT_FOR_BATCH | frames.PRODUCE_BATCH | frames.COLLECTIVE
_LEAST_SHARE = 0.01  # of a process's time, for what it lost to matter
_LEAST_RECENT_NS = 200 * MS_NS
_LEAST_PERIODS = 4  # for coarse samples to show what ran in a window
_MOSTLY = 0.8


class Need(Flag):
    """Details of which a finding or a table needs all."""

    LOOP = auto()  # steps, batches, the waits for those, and collectives
    SPANS = auto()
    OPERATORS = auto()
    OPERATOR_NAMES = auto()  # or at least the count and time of each name
    GPU = auto()  # work, and the calls that launched it
    FORKS = auto()
    STACKS = auto()  # exact calls, or the spans and operators that stand in for stacks


_lacking: WeakKeyDictionary[Process, Need] = WeakKeyDictionary()  # a cache


def lacks(processes: Iterable[Process], needs: Need) -> bool:
    return any(_lacks(process) & needs for process in processes if process.left_out)


def _lacks(process: Process) -> Need:
    if process not in _lacking:
        found, lost_ns = Need(0), Counter[Need]()
        for lost in process.left_out:
            needs = _needs_of(process, lost)
            lost_ns.update(dict.fromkeys(needs, lost.total_ns))
            # Steps and kernels are counted and averaged, so even short ones are missed.
            if lost.name == STEP_NAME or lost.category in WORK_CATEGORIES:
                found |= needs
            if lost.name == OTHER_NAMES and lost.category in OPERATOR_CATEGORIES:
                found |= Need.OPERATOR_NAMES
        for need, ns in lost_ns.items():
            if ns >= _LEAST_SHARE * process.life_ns:
                found |= need
        _lacking[process] = found
    return _lacking[process]


def _needs_of(process: Process, lost: LeftOut) -> Need:
    as_stacks = Need(0) if process.source in (model.SAMPLES, model.CALLS) else Need.STACKS
    if lost.category == SPAN_CATEGORY:
        if lost.name == STEP_NAME:
            return Need.LOOP
        is_of_loop = lost.name == OTHER_NAMES or Function(lost.name).marks() & _OF_A_LOOP
        return Need.SPANS | as_stacks | (Need.LOOP if is_of_loop else Need(0))
    if lost.category in OPERATOR_CATEGORIES:
        return Need.OPERATORS | as_stacks
    if lost.category in WORK_CATEGORIES | CALL_CATEGORIES:
        return Need.GPU
    return {"fork": Need.FORKS, "python_function": Need.STACKS}.get(lost.category, Need(0))


def lost_steps(process: Process) -> list[LeftOut]:
    return [it for it in process.left_out if (it.category, it.name) == (SPAN_CATEGORY, STEP_NAME)]


@dataclass
class Recent:
    of: Job
    start_ns: int

    @cached_property
    def job(self) -> Job:
        """Made only if something needs it."""
        return clip(self.of, (self.start_ns, self.of.end_ns))

    def parts_of(self, processes: Iterable[Process]) -> list[Process]:
        wanted = {process.whole or process for process in processes}
        return [process for process in self.job.processes if process.whole in wanted and process.life_ns]


def recent(job: Job) -> Recent | None:
    """None if nothing that matters was thinned, or nothing follows it."""
    ends_ns = [process.blurred.end_ns for process in job.processes if process.blurred]
    ends_ns += (process.end_ns for process in job.processes if process.count > 1)
    ends_ns += (lost.end_ns for process in job.processes if _lacks(process) for lost in process.left_out)
    start_ns = max(ends_ns, default=None)
    if start_ns is None or job.end_ns - start_ns < _LEAST_RECENT_NS:
        return None
    return Recent(job, start_ns)


def shortest_ns(process: Process, time_ns: int) -> int:
    """The shortest stretch whose length and contents its samples show at that time. 0 if they are fine."""
    coarse = process.blurred
    return _LEAST_PERIODS * coarse.period_ns if coarse and time_ns < coarse.end_ns else 0


def sharp(process: Process, windows: Iterable[Interval], others: Iterable[Process] = ()) -> Rows:
    """The windows in which samples show what ran: all, unless the coarse ones are too short for that.

    Then it is only the finely sampled ones. To add the long coarse ones would give those too much weight.
    The samples are those of `process` and of the `others`.
    """
    found = Rows(process.store, windows)
    if not (coarse := [it.blurred for it in (process, *others) if it.blurred]):
        return found
    fine = [(max(it.end_ns for it in coarse), 2**80)]
    least_ns = _LEAST_PERIODS * max(it.period_ns for it in coarse)
    short = (window for window in found if window[1] - window[0] < least_ns)
    if intervals.length(intervals.without(short, fine)) <= (1 - _MOSTLY) * intervals.length(found):
        return found
    return Rows(process.store, intervals.common(found, fine))
