"""What the thread that runs a loop did, stretch by stretch. A *part* is a start, an end and a name.

Stacks give each part its name. Spans then correct the edges of those that they time exactly.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from operator import itemgetter
from statistics import median

from forksafe_prof._report import frames, intervals, model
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

_LEAST_SHARE = 0.02  # for a function to be a part
_USUAL_STEP = 1.5  # times the median
_MOST_FOR_MEDIAN = 10_000


def usual_step_ns(process: Process) -> float:
    """The median of its whole steps."""
    steps = process.rows(model.STEPS)
    lengths = (end - start for start, end in steps)
    return median(islice(lengths, 0, None, len(steps) // _MOST_FOR_MEDIAN + 1)) if steps else 0


def stack_phases(process: Process) -> StackPhases:
    longest_ns = _USUAL_STEP * usual_step_ns(process)
    usual = process.profile((s, e) for s, e in process.rows(model.STEPS) if e - s <= longest_ns)
    return StackPhases(process.profile(), usual if process.has_steps else None)


def parts_of(job: Job, process: Process) -> Rows:
    """Over its whole recording. The time that has no name is left out."""
    return process.remember("parts", lambda: _joined(_parts(job, process)))


def during(job: Job, process: Process, phase: str) -> Iterator[Interval]:
    return intervals.union(part for part in parts_of(job, process) if part[2] == phase)


def named_times(parts: Iterable[Row]) -> Counter[str]:
    found: Counter[str] = Counter()
    for start, end, name in parts:
        found[name] += end - start
    return found


def without_small_functions(parts: Rows, whole_ns: int) -> Iterator[Row]:
    times = named_times(parts)
    return (part for part in parts if part[2] in PHASES or times[part[2]] >= _LEAST_SHARE * whole_ns)


def _parts(job: Job, process: Process) -> Iterator[Row]:
    parts = Rows(job.store, _from_stacks(job, process, process.main) if process.main else ())
    if process.source == model.OPERATORS:
        for name, windows in of_operators.passes(job, process).items():
            kept = () if name == COLLECTIVES else PHASES - {OPTIMIZER}  # which may have called a closure
            parts = _overlaid(job, parts, windows, name, kept)
    waits = intervals.union(process.batch_waits, data_waits.waits(process))
    parts = _overlaid(job, parts, waits, DATA, (EVALUATION, CHECKPOINTS, COMPILE))
    if process.has_steps:
        parts = _overlaid(job, parts, evaluations(process), EVALUATION, (CHECKPOINTS,))
    return iter(_overlaid(job, parts, process.during(model.SAVES), SAVING, ()))


def _from_stacks(job: Job, process: Process, thread: Thread) -> Iterator[Row]:
    """Where spans time the waits for a batch, a sample of one must not stand for the time around it too.

    That time gets the name of the next other sample, which loses as much to the wait before it.
    """
    phases, names = stack_phases(process), dict[int, str]()
    is_timed = process.source == model.SAMPLES and bool(process.batch_waits)
    timed_from_ns = next(iter(process.batch_waits))[0] if is_timed else process.end_ns
    unnamed_ns = None
    for start, end, number, _ in thread.segments:
        stack = job.stacks.all[number]
        if number not in names:
            names[number] = phases.name_of(stack) or ""
        if names[number] == DATA and stack.marks & frames.WAIT_FOR_BATCH and start >= timed_from_ns:
            unnamed_ns = start if unnamed_ns is None else unnamed_ns
            continue
        if unnamed_ns is not None and names[number] in (EVALUATION, CHECKPOINTS):
            unnamed_ns = None  # it is none of those, or its stack would have said so
        if names[number]:
            yield start if unnamed_ns is None else unnamed_ns, end, names[number]
        unnamed_ns = None


def _overlaid(job: Job, parts: Rows, windows: Iterable[Interval], name: str, kept: Iterable[str]) -> Rows:
    """The windows get this name, except where they have one of the `kept`."""
    kept = frozenset(kept)
    taken = Rows(job.store, intervals.without(windows, (part[:2] for part in parts if part[2] in kept)))
    rest = ((start, end, part[2]) for start, end, part in intervals.pieces_outside(parts, taken))
    return Rows(job.store, chain(rest, ((start, end, name) for start, end in taken)))


def _joined(parts: Iterable[Row]) -> Iterator[Row]:
    for name, run in groupby(parts, key=itemgetter(2)):
        yield from ((start, end, name) for start, end in intervals.union(run))
