"""The stretch of time that a trace shows: the window, or the steps that were asked for."""

from forksafe_prof._spool import notices
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.observed import Observed


class Scope:
    def __init__(self, capture: Capture, observed: Observed) -> None:
        self.capture = capture
        self.observed = observed
        self.start_ns, self.end_ns = capture.start_ns, capture.control.end_ns()
        self._stretches = notices.stretches(capture.path) if capture.steps else {}
        begun = [stretch for stretch in self._stretches.values() if stretch.start_ns]
        if begun:
            self.start_ns = min(stretch.start_ns for stretch in begun)
        if begun and not self._short_of_steps():
            self.end_ns = max(stretch.end_ns for stretch in begun)

    def _short_of_steps(self) -> dict[str, int]:
        return {worker: s.count for worker, s in self._stretches.items() if s.count < self.capture.steps}

    def steps_of(self, worker: str) -> range | None:
        stretch = self._stretches.get(worker)
        return (
            range(stretch.first, stretch.first + self.capture.steps) if stretch and stretch.start_ns else None
        )

    def shortfall(self, worker: str) -> list[str]:
        count, steps, plan = self._short_of_steps().get(worker), self.steps_of(worker), self.capture.step_plan
        reasons = [] if count is None else [f"it finished only {count} of {self.capture.steps} steps"]
        if steps and plan.first and steps.start != plan.first and plan.multiple == 1:
            reasons.append(f"it was past step {plan.first}, so it began at step {steps.start}")
        return reasons

    def notes(self) -> list[str]:
        if self.capture.steps and not any(stretch.start_ns for stretch in self._stretches.values()):
            if any(stretch.end_ns for stretch in self._stretches.values()):
                return ["no process reached the first step asked for, so the trace has all that was recorded"]
            return [
                "no step came, so the trace has all that was recorded until the timeout; "
                "steps are optimizer steps, or calls of forksafe_prof.step() outside compiled code"
            ]
        short = len(self._short_of_steps())
        return [f"{short} processes did not finish {self.capture.steps} steps"] if short else []
