"""When a loop waited for its data, and for which DataLoader."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Process
from forksafe_prof._report.rows import Rows

LEAST_SHARE = 0.2  # of a loop's time, for its waits to be a finding
_LEAST_BATCHES = 3
_MOST_BACKWARD = 0.05  # of an evaluation's time: a sample at its edge can be of the step beside it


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


def evaluations(process: Process) -> Iterator[Interval]:
    """The passes over loaders that feed no steps. So an evaluation needs no function of its own."""
    passes: dict[str, Rows] = {}
    steps_with: Counter[str] = Counter()
    in_a_row: Counter[str] = Counter()
    latest: dict[str, int] = {}
    for (loader, step, is_whole), group in groupby(_with_steps(process), key=itemgetter(2, 3, 4)):
        first = next(group)
        if last := deque(group, maxlen=1):  # noqa: B031 - it goes on from the first
            passes.setdefault(loader, Rows(process.store)).add((first[0], last[0][1]))
        if is_whole and latest.get(loader) != step:
            steps_with[loader] += 1
            in_a_row[loader] += latest.get(loader) == step - 1
            latest[loader] = step

    def is_evaluation(loader: str) -> bool:
        if (
            2 * steps_with[loader] > len(process.rows(model.STEPS))
            or 2 * in_a_row[loader] > steps_with[loader]
        ):
            return False
        profile = process.profile(passes[loader])
        training_ns = profile.marked(frames.BACKWARD | frames.OPTIMIZER).total().wall_ns
        # Outside steps, a pass with no model is as likely to prepare the data.
        runs_model = profile.unmarked(frames.WAIT_FOR_BATCH).marked(frames.FORWARD).times
        return bool(steps_with[loader] or runs_model) and (
            training_ns <= _MOST_BACKWARD * intervals.length(passes[loader])
        )

    return intervals.union(*(passes[loader] for loader in passes if loader and is_evaluation(loader)))


def _with_steps(process: Process) -> Iterable[tuple[int, int, str, int, bool]]:
    """Each wait and its loader, with the number of whole steps before it, and whether it is in one."""
    steps = iter(process.rows(model.STEPS))
    step, number = next(steps, None), 0
    for start, end, loader in intervals.outermost(process.batch_waits):
        while step and step[1] <= start:
            step, number = next(steps, None), number + 1
        yield start, end, loader, number, bool(step and step[0] <= start)
