"""The parts of a process's whole steps: the user's own spans if those cover half, and else the phases."""

from collections.abc import Iterable, Iterator

from forksafe_prof._report import intervals, model
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.phases import over_time
from forksafe_prof._report.rows import Row, Rows


def stretches(job: Job, process: Process) -> Rows:
    """Each is a start, an end and a name. They are in order, and do not overlap."""
    return process.remember("parts of steps", lambda: _stretches(job, process))


def _stretches(job: Job, process: Process) -> Iterator[Row]:
    def in_steps(parts: Iterable[Row]) -> Iterator[Row]:
        return (
            (start, end, part[2]) for start, end, part in intervals.pieces(parts, process.during(model.STEPS))
        )

    functions, spans = job.stacks.functions, Rows(job.store, in_steps(_outermost_spans(process)))
    pieces = intervals.pieces_outside(spans, process.during(model.SAVES))
    unsaved = Rows(job.store, ((start, end, span[2]) for start, end, span in pieces))
    # Spans that are all ours or torch's cover only some phases.
    is_users = any(not functions[number].marks() for number in {row[2] for row in unsaved})
    if is_users and intervals.length(unsaved) >= process.step_ns / 2:
        return ((start, end, functions[number].name) for start, end, number in spans)
    parts = over_time.parts_of(job, process)
    names = over_time.large_parts(over_time.named_times(in_steps(parts)), process.step_ns)
    return in_steps(part for part in parts if part[2] in names)


def _outermost_spans(process: Process) -> Iterator[Row]:
    main, around = str(process.facts.get("os_pid", process.pid)), _around_steps(process)
    return intervals.outermost(
        (start, end, number)
        for start, end, number, tid in process.rows(model.SPANS)
        if tid == main and number not in around and end - start < process.step_ns
    )


def _around_steps(process: Process) -> set[int]:
    """Spans such as an epoch, which hold a whole step and more. By name, as the capture may cut one short."""
    found = set()
    steps = iter(process.rows(model.STEPS))
    step = next(steps, None)
    for start, end, number, _ in process.rows(model.SPANS):
        while step and step[0] < start:
            step = next(steps, None)
        if step and step[1] <= end and end - start >= 1.5 * (step[1] - step[0]):
            found.add(number)
    return found
