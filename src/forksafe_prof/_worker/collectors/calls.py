"""Records every Python and C call. The work is done in C: see _native/calls/."""

from __future__ import annotations

import os
import sys

from forksafe_prof._base import PACKAGE_FOLDER
from forksafe_prof._base.units import MS_NS
from forksafe_prof._native import core
from forksafe_prof._spool import layout
from forksafe_prof._spool.collector_states import OK
from forksafe_prof._worker.collectors.contract import Collector

_OWN_FOLDER = PACKAGE_FOLDER + os.sep
_CLOCK_SOURCE = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
_FIRST_PAUSE_NS, _LONGEST_PAUSE_NS = 4 * MS_NS, 50 * MS_NS
_NOTE_WRITER = layout.FIRST_CALL_WRITER - 1

_NO_TOOL = "other tools hold both spare places in sys.monitoring; use --python sample"
_DISPLACED = (
    "calls are missing after the program asked for our place in sys.monitoring"
    if sys.version_info >= (3, 12)
    else "calls are missing while the program set a profile hook of its own, as cProfile does"
)


def _kernel_trusts_counter() -> bool:
    """Whether the kernel keeps time by the CPU's timestamp counter, which is faster to read than a clock."""
    try:
        return core.read_file(_CLOCK_SOURCE, 16) == b"tsc\n"
    except OSError:
        return False


class Calls(Collector):
    name = "python"
    _is_on = _was_displaced = False
    _process = 0
    _pause_ns = _FIRST_PAUSE_NS

    def start(self) -> str | None:
        context = self._context
        if context.settings.python != "calls":
            return None
        self._is_on, self._process = True, core.process_key()
        options = (context.settings.min_call_ns, _kernel_trusts_counter(), _OWN_FOLDER)
        try:
            if not core.start_calls(context.recorder, *options, self._on_displaced):
                return _NO_TOOL
        except NotImplementedError as error:
            return str(error)
        context.polls.add(self._poll, core.now_ns() + self._pause_ns)
        return None if self._was_displaced else OK

    def stop(self) -> None:
        if self._is_on:
            core.check_call_hooks()
            if core.call_hook_is_lost():
                self._on_displaced()
        self.abandon()

    def abandon(self) -> None:
        if self._is_on:
            self._is_on = False
            core.stop_calls()

    def _poll(self) -> int | None:
        if not self._is_on:
            return None
        core.check_call_hooks()
        self._pause_ns = min(2 * self._pause_ns, _LONGEST_PAUSE_NS)
        return core.now_ns() + self._pause_ns

    def _on_displaced(self) -> None:
        """The program has taken our hook."""
        # Check the process, since a child that was forked from C still has its parent's collector.
        if not self._was_displaced and core.process_key() == self._process:
            self._was_displaced = True
            writer = self._context.new_writer(_NOTE_WRITER)  # `stop` runs after the recorder is closed
            self._context.set_state(self.name, _DISPLACED, writer)
            writer.close()
