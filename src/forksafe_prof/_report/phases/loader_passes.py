"""Finds evaluations by their use of a DataLoader, so that one needs no function of its own.

A *pass* is two or more waits in a row for one loader, with no end of a step between them. Training makes
those too, when it adds up gradients, but then in step after step, or with a backward pass inside.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Process
from forksafe_prof._report.rows import Row, Rows

_LONG_PASS = 5  # waits. The end of an epoch makes a pass of two over the training loader.
_MOST_TRAINING = 0.05  # of an evaluation's time: a sample at its edge can be of the step beside it


@dataclass
class _Use:
    """All the use of one loader, or only its long passes."""

    passes: Rows
    steps: int = 0  # the whole ones that it is used in
    in_a_row: int = 0  # those of them that follow another
    latest_step: int | None = None

    def add(self, start_ns: int, end_ns: int, waits: int, step: int | None) -> None:
        if waits > 1:
            self.passes.add((start_ns, end_ns))
        if step is not None and step != self.latest_step:
            self.steps += 1
            self.in_a_row += self.latest_step == step - 1
            self.latest_step = step


def evaluations(process: Process) -> Iterator[Interval]:
    can_show_backward = any(thread.marks & frames.BACKWARD for thread in process.threads)
    if not can_show_backward and process.source not in (model.SAMPLES, model.CALLS):
        return iter(())
    uses: dict[tuple[str, bool], _Use] = {}
    for (loader, step, is_whole), run in groupby(_with_steps(process), key=itemgetter(2, 3, 4)):
        start_ns = end_ns = waits = 0
        for waits, (start, end_ns, *_) in enumerate(run, 1):  # noqa: B007 - the last ones are wanted
            start_ns = start if waits == 1 else start_ns
        for is_long in {False, waits >= _LONG_PASS} if loader else ():
            use = uses.setdefault((loader, is_long), _Use(Rows(process.store)))
            use.add(start_ns, end_ns, waits, step if is_whole else None)
    return intervals.union(*(use.passes for use in uses.values() if _is_evaluation(process, use)))


def _is_evaluation(process: Process, use: _Use) -> bool:
    def inside_ns(stretches: Iterator[Interval]) -> int:
        return intervals.length(intervals.common(stretches, use.passes))

    if 2 * use.steps > len(process.rows(model.STEPS)) or 2 * use.in_a_row > use.steps:
        return False
    # Outside steps, a pass with no model is as likely to prepare the data.
    forward = intervals.without(process.marked(frames.FORWARD), process.marked(frames.WAIT_FOR_BATCH))
    if not use.steps and not inside_ns(forward):
        return False
    training = (thread.marked(frames.BACKWARD | frames.OPTIMIZER) for thread in process.threads)
    return inside_ns(intervals.union(*training)) <= _MOST_TRAINING * intervals.length(use.passes)


def _with_steps(process: Process) -> Iterator[Row]:
    """Each wait and its loader, with the number of whole steps before it, and whether it is in one."""
    steps = iter(process.rows(model.STEPS))
    step, number = next(steps, None), 0
    for start, end, loader in intervals.outermost(process.batch_waits):
        while step and step[1] <= start:
            step, number = next(steps, None), number + 1
        yield start, end, loader, number, bool(step and step[0] <= start)
