"""Follows a capture by steps, and says when it has all that it will get."""

import time

from forksafe_prof._daemon.remote import Daemon
from forksafe_prof._native import core
from forksafe_prof._outside.monitor import Monitor
from forksafe_prof._spool import notices
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.selection import Selection
from forksafe_prof._units import SECOND_NS

_WATCHING_S = 0.4


class StepWatch:
    def __init__(self, capture: Capture, monitor: Monitor, timeout_ns: int) -> None:
        self._capture = capture
        self._monitor = monitor
        self._timeout_ns = timeout_ns
        self._progress_ns = capture.start_ns
        self.fewest = 0  # steps finished by the process that is furthest behind

    def is_done(self, now_ns: int) -> bool:
        try:
            stretches = notices.stretches(self._capture.path)
        except FileNotFoundError:
            return True
        self._progress_ns = max(self._progress_ns, *(stretch.end_ns for stretch in stretches.values()), 0)
        counts = [s.count for worker, s in stretches.items() if not self._monitor.has_ended(worker)]
        self.fewest = min(counts, default=self._capture.steps if stretches else 0)
        return self.fewest >= self._capture.steps or now_ns - self._progress_ns > self._timeout_ns


def watch_pace(daemon: Daemon, selection: Selection) -> tuple[int, int, float] | None:
    """Of the selected processes that step: the lowest and highest number, and the most steps a second."""
    before, began_ns = _step_numbers(daemon, selection), core.now_ns()
    time.sleep(_WATCHING_S)
    after, seconds = _step_numbers(daemon, selection), (core.now_ns() - began_ns) / SECOND_NS
    gains = {worker: number - before.get(worker, number) for worker, number in after.items()}
    # One that stepped long ago, such as an evaluator, should not count beside those that are stepping now.
    numbers = [after[worker] for worker, gain in gains.items() if gain] or list(after.values())
    return (min(numbers), max(numbers), max(gains.values()) / seconds) if numbers else None


def _step_numbers(daemon: Daemon, selection: Selection) -> dict[str, int]:
    reports = filter(selection.includes_report, daemon.poll(SECOND_NS))
    return {report["worker"]: int(report["step"]) for report in reports if report.get("step", "0") != "0"}
