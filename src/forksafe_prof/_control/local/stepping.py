"""Follows a capture by steps, and says when it has all that it will get."""

import time
from itertools import pairwise
from typing import NamedTuple

from forksafe_prof._base.fields import Fields
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._control.daemon.remote import Daemon
from forksafe_prof._control.local.resources import ResourceMonitor
from forksafe_prof._native import core
from forksafe_prof._spool import notices
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.selection import Selection

_READINGS, _READING_PERIOD_S = 4, 0.1


class StepWatch:
    def __init__(
        self, capture: Capture, monitor: ResourceMonitor, reports: list[Fields], timeout_ns: int
    ) -> None:
        # A worker posts no notice until its Python runs, which a long C call can put off.
        self._expected = {
            report["worker"]: notices.Stretch()
            for report in reports
            if report["outcome"] == "traced" and _has_stepped(report)
        }
        self._capture = capture
        self._monitor = monitor
        self._timeout_ns = timeout_ns
        self._progress_ns = capture.start_ns
        self.fewest = 0  # steps finished by the process that is furthest behind

    def is_done(self, now_ns: int) -> bool:
        try:
            stretches = self._expected | notices.stretches(self._capture.path)
        except FileNotFoundError:
            stretches = self._expected  # the spool was deleted, and is about to be made again
        self._progress_ns = max(self._progress_ns, *(stretch.end_ns for stretch in stretches.values()), 0)
        counts = [s.count for worker, s in stretches.items() if not self._monitor.has_ended(worker)]
        self.fewest = min(counts, default=self._capture.steps if stretches else 0)
        return self.fewest >= self._capture.steps or now_ns - self._progress_ns > self._timeout_ns


def _has_stepped(report: Fields) -> bool:
    return report.get("step", "0") != "0"


def first_steps(capture: Capture) -> list[int]:
    """The numbers at which its processes began to record."""
    try:
        return sorted({each.first for each in notices.stretches(capture.path).values() if each.count})
    except FileNotFoundError:
        return []


class _StepNumbers(NamedTuple):
    asked_ns: int
    numbers: dict[str, int]  # by worker
    answered_ns: int


def watch_pace(daemon: Daemon, selection: Selection) -> tuple[int, int, float] | None:
    """Of the selected processes that step: the lowest and highest number, and the most steps a second."""
    readings = [_read_step_numbers(daemon, selection)]
    for _ in range(_READINGS):
        time.sleep(_READING_PERIOD_S)
        readings.append(_read_step_numbers(daemon, selection))
    after, gains = readings[-1].numbers, _gains(readings[0], readings[-1])
    # One that stepped long ago, such as an evaluator, should not count beside those that are stepping now.
    numbers = [after[worker] for worker, gain in gains.items() if gain] or list(after.values())
    # A stall lowers the pace over the whole watch, so also take the pace between each two readings. There the
    # first step is not counted, since it may have begun before the earlier reading.
    paces = [_pace(readings[0], readings[-1], 0), *(_pace(*part, 1) for part in pairwise(readings))]
    return (min(numbers), max(numbers), max(paces)) if numbers else None


def _read_step_numbers(daemon: Daemon, selection: Selection) -> _StepNumbers:
    asked_ns = core.now_ns()
    reports = filter(selection.includes_report, daemon.poll(SECOND_NS))
    numbers = {report["worker"]: int(report["step"]) for report in reports if _has_stepped(report)}
    return _StepNumbers(asked_ns, numbers, core.now_ns())


def _gains(before: _StepNumbers, after: _StepNumbers) -> dict[str, int]:
    return {worker: number - before.numbers.get(worker, number) for worker, number in after.numbers.items()}


def _pace(before: _StepNumbers, after: _StepNumbers, uncounted: int) -> float:
    steps = max(_gains(before, after).values(), default=0) - uncounted
    return steps * SECOND_NS / (after.answered_ns - before.asked_ns)
