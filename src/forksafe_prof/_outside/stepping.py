"""Follows a capture by steps, and says when it has all that it will get."""

from forksafe_prof._outside.monitor import Monitor
from forksafe_prof._spool import notices
from forksafe_prof._spool.capture import Capture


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
