"""Samples the stack of every Python thread. Our thread asks for the GIL rather than wait for its release."""

from __future__ import annotations

from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._spool.collector_states import OK
from forksafe_prof._worker.collectors.contract import Collector

_BIASED = (
    "samples favour calls that release the GIL: this Python is laid out differently from the one that "
    "forksafe-prof was built for; reinstall it from source"
)


class Samples(Collector):
    name = "python"
    _thread: core.BackgroundThread | None = None

    def start(self) -> str | None:
        context = self._context
        if context.settings.python == "off":
            return "switched off by the python option"
        if context.settings.python == "calls":
            return None
        self._period_ns = round(SECOND_NS / context.settings.rate_hz)
        self._noise = core.now_ns()
        self._due_ns = core.now_ns() + self._random_below(self._period_ns)
        self._thread = context.threads.add("fsprof-sampler", self._on_due, self._due_ns)
        return context.threads.resume() or (OK if core.SAMPLES_ARE_UNBIASED else _BIASED)

    def stop(self) -> None:
        if self._thread:
            self._context.threads.remove(self._thread)
            self._thread = None

    def _on_due(self) -> int:
        core.sample(self._context.recorder)
        self._context.check_role()
        # Vary the gap, or samples could keep hitting one phase of a periodic program. A missed sample is not
        # made up for: the next one stands for more time.
        gap_ns = self._period_ns // 2 + self._random_below(self._period_ns)
        self._due_ns = max(self._due_ns + gap_ns, core.now_ns() + self._period_ns // 2)
        return self._due_ns

    def _random_below(self, limit: int) -> int:
        # A linear congruential generator of our own: the state of `random` belongs to the program.
        self._noise = (self._noise * 6364136223846793005 + 1442695040888963407) % 2**64
        return self._noise * limit >> 64
