"""What happens at a step boundary: the integrations hear of it, and `--steps` counts it."""

from __future__ import annotations

from forksafe_prof._base import diagnostics
from forksafe_prof._native import core
from forksafe_prof._spool import notices
from forksafe_prof._worker.collectors.contract import Collector


class Steps(Collector):
    name = "steps"
    _stretch: notices.Stretch | None = None

    def start(self) -> None:
        context = self._context
        if context.capture.steps and core.steps_done():
            context.awaits_step = True
            notices.post(context.spool_prefix, notices.STEPS, notices.Stretch().as_text())
        if context.capture.steps or context.settings.wants_ops:
            core.observe_steps(self._on_boundary)

    def stop(self) -> None:
        core.observe_steps(None)

    abandon = stop

    def _on_boundary(self, has_passed: bool) -> None:
        """Called before and after each boundary, so that our starts and saves fall outside counted steps."""
        try:
            if has_passed:
                self._count()
            else:
                self._prepare()
        except Exception as error:
            diagnostics.report_bug(self.name, error)

    def _prepare(self) -> None:
        context, stretch, number = self._context, self._stretch, core.steps_done() + 1
        wanted = context.capture.steps
        context.awaits_step = bool(wanted) and not stretch and not context.capture.step_plan.begins_at(number)
        # At the end of the last wanted step, a save would count as part of it. `_count` pauses afterwards.
        if not wanted or not stretch or stretch.count + 1 < wanted:
            for integration in context.integrations:
                integration.at_step()
        if context.awaits_step:  # show the owner that we do step, so that it does not time out
            notices.post(context.spool_prefix, notices.STEPS, notices.Stretch(end_ns=core.now_ns()).as_text())
        elif wanted and not stretch:
            self._stretch = notices.Stretch(first=number, start_ns=core.now_ns())

    def _count(self) -> None:
        context, stretch = self._context, self._stretch
        if not stretch or context.capture.has_ended() or stretch.count >= context.capture.steps:
            return
        stretch.count, stretch.end_ns = core.steps_done() - stretch.first, core.now_ns()
        is_done = stretch.count >= context.capture.steps
        if is_done:
            context.finish()
        notices.post(context.spool_prefix, notices.STEPS, stretch.as_text())
        if is_done:
            for integration in context.integrations:
                integration.pause()
