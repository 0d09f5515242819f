"""Forward and backward in a trace with no stacks, which tells them only by its operators' names and order."""

import heapq
from collections.abc import Iterator
from enum import IntEnum, auto

from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.phases.of_stacks import BACKWARD, COLLECTIVES, FORWARD
from forksafe_prof._report.rows import Row, Rows
from forksafe_prof._report.stacks import Stack

_MOVES = ("aten::to", "aten::copy_", "aten::empty", "aten::zeros")  # of a batch, before the model runs


class _Is(IntEnum):
    BOUNDARY = auto()  # a step's end, an optimizer's, or a wait for a batch: no pass goes on past it
    BACKWARD = auto()
    ZEROING = auto()
    MOVE = auto()
    OPERATOR = auto()


def passes(job: Job, process: Process) -> dict[str, Iterator[Interval]]:
    """By phase. A later one goes over an earlier one."""
    zeroing = Rows(job.store)
    found = Rows(job.store, _passes(_events(job, process), zeroing))
    starting = (
        t.marked(frames.COLLECTIVE) for t in process.threads if t is not process.main and t.runs_a_model
    )
    return {
        FORWARD: intervals.without((row[:2] for row in found if row[2] == FORWARD), zeroing),
        BACKWARD: intervals.union(row for row in found if row[2] == BACKWARD),
        COLLECTIVES: intervals.common(intervals.union(*starting), process.during(model.COLLECTIVES)),
    }


def _passes(events: Iterator[Row], zeroing: Rows) -> Iterator[Row]:
    """Backward lasts from its first operator to its last. Forward is the operators that lead up to it.

    The stretches in zero_grad are added to `zeroing`.
    """
    forward: Interval | None = None
    backward: Interval | None = None
    has_run_backward = False  # since the last boundary
    for start, end, kind, is_in_optimizer in events:
        if kind == _Is.ZEROING:
            zeroing.add((start, end))
        if kind == _Is.BACKWARD:
            if forward:
                yield forward[0], min(forward[1], start), FORWARD
            forward, backward = None, (backward[0], max(backward[1], end)) if backward else (start, end)
            has_run_backward = True
            continue
        if backward:
            yield *backward, BACKWARD
        backward = None
        # An optimizer that calls its closure again runs operators of its own, up to the next zero_grad.
        if kind == _Is.BOUNDARY or (kind == _Is.ZEROING and is_in_optimizer and has_run_backward):
            forward, has_run_backward = None, has_run_backward and kind != _Is.BOUNDARY
        elif kind == _Is.OPERATOR or (forward and kind == _Is.MOVE):
            forward = forward[0] if forward else start, end
    if backward:
        yield *backward, BACKWARD


def _events(job: Job, process: Process) -> Iterator[Row]:
    """Each is a start, an end, what it is, and whether it is inside an optimizer's step."""
    stacks, segments = job.stacks.all, process.main.segments if process.main else ()
    kinds = {number: _kind_of(stacks[number]) for number in {row[2] for row in segments}}
    stepping = intervals.union(row for row in segments if kinds[row[2]][1])
    # With a GPU, backward's operators run on autograd's threads.
    backward = intervals.union(*(thread.marked(frames.BACKWARD) for thread in process.threads))
    return heapq.merge(
        ((start, end, *kinds[number]) for start, end, number, _ in segments if kinds[number][0]),
        ((start, end, _Is.BACKWARD, False) for start, end in backward),
        *(
            ((end, end, _Is.BOUNDARY, False) for _, end in rows)
            for rows in (process.rows(model.STEPS), stepping)
        ),
    )


def _kind_of(stack: Stack) -> tuple[_Is | None, bool]:
    names = [function.name for function in stack.functions()]
    is_in_optimizer = any(name.startswith("Optimizer.step#") for name in names)
    operator = next((name for name in names if "::" in name or name.startswith("Compiled")), None)
    if stack.marks & frames.WAIT_FOR_BATCH:
        return _Is.BOUNDARY, is_in_optimizer
    if any(name.startswith("Optimizer.zero_grad#") for name in names):
        return _Is.ZEROING, is_in_optimizer
    if not operator or stack.marks & frames.BACKWARD:
        return None, is_in_optimizer
    return _Is.MOVE if operator in _MOVES else _Is.OPERATOR, is_in_optimizer
