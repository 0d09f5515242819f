"""When a loop waited for its data, and for which DataLoader."""

from collections.abc import Iterator

from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Process
from forksafe_prof._report.rows import Rows

LEAST_SHARE = 0.2  # of a loop's time, for its waits to be a finding
_LEAST_BATCHES = 3


def loop_time(process: Process) -> Iterator[Interval]:
    """A loop that does not step, such as inference, runs from its first batch to its last.

    The wait for the first is the loader's start, which is left out as a first step is.
    """
    if process.step_ns:
        return process.during(model.STEPS)
    batches = process.batch_waits or process.rows(model.BATCH_WAITS)
    if len(batches) < _LEAST_BATCHES:
        return iter(())
    return iter([(next(iter(batches))[1], max(row[1] for row in batches))])


def waits(process: Process) -> Rows:
    """When the loop waited for a DataLoader or, if it has none, for a queue or pipe during a step."""
    return process.remember("waits for data", lambda: _waits(process))


def _waits(process: Process) -> Iterator[Interval]:
    if process.batch_waits:
        return intervals.common(intervals.union(process.batch_waits), loop_time(process))
    marks = frames.RECEIVE if process.rows(model.BATCH_WAITS) else frames.RECEIVE | frames.WAIT_FOR_BATCH
    waiting = intervals.common(process.marked(marks), loop_time(process))
    # With no steps, a queue is known to hold data only while another thread fetches a batch.
    return waiting if process.step_ns else intervals.common(waiting, process.during(model.BATCH_WAITS))


def waits_by_loader(process: Process) -> dict[str, Rows]:
    """`waits`, by the loader's name. That is empty if the trace does not have it."""
    found: dict[str, Rows] = {}
    for start, end, row in intervals.pieces(intervals.outermost(process.batch_waits), loop_time(process)):
        found.setdefault(row[2], Rows(process.store)).add((start, end))
    return found or {"": waits(process)}
