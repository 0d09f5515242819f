"""The stretch that a report is asked for, by times or by steps, and the words for one."""

import math
from dataclasses import dataclass
from typing import Any

from forksafe_prof._base.errors import UsageError
from forksafe_prof._report import intervals, model, thinned
from forksafe_prof._report.clipping import clip
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job, Process


@dataclass(frozen=True)
class Wanted:
    """Times are from the trace's start or, if negative, from its end. `steps` is as a slice's two ends."""

    from_ns: int | None = None
    to_ns: int | None = None
    steps: tuple[int | None, int | None] | None = None


def select(job: Job, wanted: Wanted) -> Job:
    if wanted == Wanted():
        return job
    if wanted.steps and wanted != Wanted(steps=wanted.steps):
        raise UsageError(f"give --steps, or --from and --to, and not both. {_what_it_has(job)}")
    part = _by_steps(job, *wanted.steps) if wanted.steps else _by_times(job, wanted.from_ns, wanted.to_ns)
    if not part.devices and not any(process.life_ns for process in part.processes):
        raise UsageError(f"nothing was recorded {in_words(part)}. {_what_it_has(job)}")
    return part


def _by_times(job: Job, from_ns: int | None, to_ns: int | None) -> Job:
    start, end = (
        ns + job.duration_ns * (ns < 0) for ns in (from_ns or 0, job.duration_ns if to_ns is None else to_ns)
    )
    if start >= job.duration_ns:
        raise UsageError(f"--from {_seconds(start)} is at or past the end. {_what_it_has(job)}")
    if end <= 0:
        raise UsageError(f"--to is at or before the start. {_what_it_has(job)}")
    if start >= end:
        times = f"--from, at {_seconds(start)}, is not before --to, at {_seconds(end)}"
        raise UsageError(f"{times}. {_what_it_has(job)}")
    return clip(job, (job.start_ns + max(start, 0), job.start_ns + min(end, job.duration_ns)))


def _by_steps(job: Job, first: int | None, stop: int | None) -> Job:
    text = f"--steps {'' if first is None else first}:{'' if stop is None else stop}"
    wanted = range(first or 0, 2**62 if stop is None else stop)
    if not wanted:
        raise UsageError(f"{text} is empty: B must be more than A, and is not included. {_what_it_has(job)}")
    windows: dict[Process, Interval] = {}
    numbers: set[int] = set()
    for process in job.processes:
        if not (process.rows(model.STEP_NUMBERS) or _steps_known_from(process)):
            continue
        rows = [row for row in process.rows(model.STEP_NUMBERS) if row[2] in wanted]
        found = {row[2] for row in rows}
        ends = {wanted[0], wanted[-1]} - found
        if any(number < _steps_known_from(process) for number in ends):
            raise UsageError(
                f"{text} begins or ends where steps were left out, to keep the capture small. "
                f"--from and --to work there. {_what_it_has(job)}"
            )
        start, end = intervals.extent(rows) or (0, 0)
        # A whole step of Kineto's lasts longer than its range: until the next, or until its GPU is done.
        later = (ended for began, ended in process.rows(model.STEPS) if start <= began < end)
        windows[process] = start, max(end, max(later, default=end))
        numbers |= found
    window = intervals.extent(sorted(it for it in windows.values() if it[0] < it[1]))
    if not window:
        raise UsageError(f"{text} names no step of this trace. {_what_it_has(job)}")
    part = clip(job, window, windows)
    part.steps = min(numbers), max(numbers)
    return part


def _steps_known_from(process: Process) -> float:
    """The number from which none of its steps was left out."""
    ends_ns = [lost.end_ns for lost in thinned.lost_steps(process)]
    if not ends_ns:
        return 0
    return min(
        (row[2] for row in process.rows(model.STEP_NUMBERS) if row[1] > max(ends_ns)), default=math.inf
    )


def _what_it_has(job: Job) -> str:
    text = f"The trace lasts {_seconds(job.duration_ns)}"
    numbers = {row[2] for process in job.processes for row in process.rows(model.STEP_NUMBERS)}
    if known_from := max(map(_steps_known_from, job.processes), default=0):
        later = f"from {known_from} to {max(numbers)}" if known_from < math.inf else "nowhere"
        return f"{text}, and its steps are all there {later}"
    return (
        f"{text}, and has steps {min(numbers)} to {max(numbers)}" if numbers else f"{text}, and has no steps"
    )


def _seconds(ns: int, fine_ns: int = 0) -> str:
    """With three digits for `fine_ns`, so that the two ends of a short stretch differ."""
    places = min(max(11 - int(math.log10(max(fine_ns or abs(ns), 1))), 0), 9)
    text = f"{ns / 1e9:.{places}f}"
    return f"{text.rstrip('0').rstrip('.') if places else text} s"


def offset_ns(job: Job) -> int:
    """Of its start, from that of the trace."""
    return job.start_ns - (job.whole or job).start_ns


def times_in_words(job: Job, start_ns: int, end_ns: int) -> str:
    start, end = (_seconds(ns - (job.whole or job).start_ns, end_ns - start_ns) for ns in (start_ns, end_ns))
    return f"from {start} to {end}"


def in_words(job: Job) -> str:
    """As in "steps 100 to 109, from 41.2 s to 45.3 s of 600 s"."""
    text = f"{times_in_words(job, job.start_ns, job.end_ns)} of {_seconds((job.whole or job).duration_ns)}"
    if not job.steps:
        return text
    first, last = job.steps
    return f"step {first}, {text}" if first == last else f"steps {first} to {last}, {text}"


def last_in_words(recent: Job) -> str:
    return f"the last {_seconds(recent.duration_ns)}"


def describe(job: Job) -> dict[str, Any] | None:
    if not job.whole:
        return None
    return {
        "from_s": offset_ns(job) / 1e9,
        "to_s": (offset_ns(job) + job.duration_ns) / 1e9,
        "trace_s": job.whole.duration_ns / 1e9,
        "first_step": job.steps[0] if job.steps else None,
        "last_step": job.steps[1] if job.steps else None,
        "text": in_words(job),
    }
