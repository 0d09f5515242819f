"""What the thread that runs a loop did, stretch by stretch. A *part* is a start, an end and a name.

Stacks give each part its name. Spans then correct the edges of those that they time exactly.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice
from statistics import median

from forksafe_prof._report import frames, intervals, model, thinned
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job, Process, Thread
from forksafe_prof._report.phases import data_waits, of_operators
from forksafe_prof._report.phases.loader_passes import evaluations
from forksafe_prof._report.phases.of_stacks import (
    CHECKPOINTS,
    COLLECTIVES,
    COMPILE,
    DATA,
    EVALUATION,
    OPTIMIZER,
    PHASES,
    SAVING,
    StackPhases,
)
from forksafe_prof._report.rows import Row, Rows
from forksafe_prof._report.stacks import Profile

_LEAST_SHARE = 0.02  # for a function to be a part
_USUAL_STEP = 1.5  # times the median
_MOST_FOR_MEDIAN = 10_000
_HOLD_WAITS = (EVALUATION, CHECKPOINTS, COMPILE)  # a wait for data inside these is part of them


def usual_step_ns(process: Process) -> float:
    """The median of its whole steps."""
    steps = process.rows(model.STEPS)
    lengths = (end - start for start, end in steps)
    return median(islice(lengths, 0, None, len(steps) // _MOST_FOR_MEDIAN + 1)) if steps else 0


def stack_phases(process: Process) -> StackPhases:
    def in_usual_steps() -> Profile:
        if thinned.lost_steps(process):  # then any time may be that of a usual step
            return process.profile()
        longest_ns = _USUAL_STEP * usual_step_ns(process)
        return process.profile(
            (start, end) for start, end in process.rows(model.STEPS) if end - start <= longest_ns
        )

    if "phases" not in process.memos:
        process.memos["phases"] = StackPhases(
            process.profile(), in_usual_steps if process.has_steps else None
        )
    found: StackPhases = process.memos["phases"]
    return found


def parts_of(job: Job, process: Process) -> Rows:
    """Over its whole recording. The time that has no name is left out."""
    return process.remember("parts", lambda: _parts(job, process))


def during(job: Job, process: Process, phase: str) -> Iterator[Interval]:
    return intervals.union(part for part in parts_of(job, process) if part[2] == phase)


def named_times(parts: Iterable[Row]) -> Counter[str]:
    found: Counter[str] = Counter()
    for start, end, name in parts:
        found[name] += end - start
    return found


def large_parts(times: Counter[str], whole_ns: int) -> Counter[str]:
    """Every phase, and the functions that take enough of the whole."""
    return Counter(
        {name: ns for name, ns in times.items() if name in PHASES or ns >= _LEAST_SHARE * whole_ns}
    )


def _parts(job: Job, process: Process) -> Rows:
    parts = Rows(job.store, _joined(_from_stacks(job, process, process.main)) if process.main else ())
    if process.source == model.OPERATORS:
        for name, windows in of_operators.passes(job, process).items():
            kept = () if name == COLLECTIVES else PHASES - {OPTIMIZER}  # which may have called a closure
            parts = _overlaid(job, parts, windows, name, kept)
    waits = intervals.union(process.batch_waits, data_waits.waits(process))
    parts = _overlaid(job, parts, waits, DATA, _HOLD_WAITS)
    if process.has_steps:
        parts = _overlaid(job, parts, evaluations(process), EVALUATION, (CHECKPOINTS,))
    return _overlaid(job, parts, process.during(model.SAVES), SAVING, ())


def _from_stacks(job: Job, process: Process, thread: Thread) -> Iterator[Row]:
    """A sample stands for the time since the one before, so it does not end where a timed wait does.

    Samples after a wait lose some of their time to it, and samples in it reach out of it by as much in all.
    Giving each phase back what it lost keeps its total true.
    """
    name_of, stacks = cache(stack_phases(process).name_of), job.stacks.all
    waits = Rows(job.store, intervals.union(process.batch_waits) if process.source == model.SAMPLES else ())
    timed_from_ns = next(iter(waits), (process.end_ns,))[0]
    inside = ((start, end, row[2], True) for start, end, row in intervals.pieces(thread.segments, waits))
    outside = (
        (start, end, row[2], False) for start, end, row in intervals.pieces_outside(thread.segments, waits)
    )
    lost_ns: dict[str | None, int] = {}
    for start, end, number, is_timed in heapq.merge(inside, outside):
        name = name_of(stacks[number])
        if is_timed and name != DATA and name not in _HOLD_WAITS:
            lost_ns[name] = lost_ns.get(name, 0) + end - start
        elif (
            not is_timed
            and name == DATA
            and stacks[number].marks & frames.WAIT_FOR_BATCH
            and start >= timed_from_ns
        ):
            name = max(lost_ns, key=lost_ns.__getitem__, default=None)
            lost_ns[name] = lost_ns.get(name, 0) - (end - start)
        if name:
            yield start, end, name


def _overlaid(job: Job, parts: Rows, windows: Iterable[Interval], name: str, kept: Iterable[str]) -> Rows:
    """The windows get this name, except where they have one of the `kept`."""
    kept = frozenset(kept)
    taken = Rows(job.store, intervals.without(windows, (part[:2] for part in parts if part[2] in kept)))
    if not taken:
        return parts
    rest = ((start, end, part[2]) for start, end, part in intervals.pieces_outside(parts, taken))
    return Rows(job.store, chain(rest, ((start, end, name) for start, end in taken)))


def _joined(parts: Iterable[Row]) -> Iterator[Row]:
    run: Row = ()
    for part in parts:
        if run and run[1] == part[0] and run[2] == part[2]:
            run = run[0], part[1], part[2]
            continue
        if run:
            yield run
        run = part
    if run:
        yield run
