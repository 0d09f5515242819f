"""One process's part in one capture: its recorder and its collectors."""

from __future__ import annotations

import os
import sys

from forksafe_prof._base import diagnostics
from forksafe_prof._base.errors import describe
from forksafe_prof._base.fields import Fields, pack_fields
from forksafe_prof._native import core
from forksafe_prof._spool import layout
from forksafe_prof._spool.collector_states import OK
from forksafe_prof._worker.collectors.calls import Calls
from forksafe_prof._worker.collectors.contract import Collector, Context
from forksafe_prof._worker.collectors.gc_pauses import GcPauses
from forksafe_prof._worker.collectors.gpu.session import Gpu
from forksafe_prof._worker.collectors.steps import Steps
from forksafe_prof._worker.integrations.table import INTEGRATIONS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from forksafe_prof._base.settings import Settings
    from forksafe_prof._spool.capture import Capture
    from forksafe_prof._worker.identity import Identity
    from forksafe_prof._worker.polls import Polls

_SWITCHED_OFF = "switched off by the python option"
# They start, and stop, in this order.
_COLLECTORS = (Calls, GcPauses, Steps, *(kind for it in INTEGRATIONS for kind in it.collectors), Gpu)


class Recording:
    """Records spans from its creation, and writes nothing else until `begin`.

    So a forked child that only goes on to exec leaves no file in the spool.
    """

    def __init__(self, capture: Capture, identity: Identity, settings: Settings, polls: Polls) -> None:
        self.capture = capture
        self.settings = settings
        self.has_begun = False
        self._identity = identity
        self._noted: Fields | None = None
        prefix = f"{capture.path}/{identity.id}"

        def new_writer(number: int) -> core.Recorder:
            origin = (identity.ppid, identity.birth_ns, identity.namespace)
            return core.Recorder(capture.control, os.fsencode(prefix), *origin, number)

        self._context = Context(capture, settings, polls, INTEGRATIONS, prefix, new_writer)
        self._recorder = self._context.recorder
        self._collectors: list[Collector] = []
        self._has_missed_marks = core.marks_were_missed()
        if settings.python != "calls":
            self._context.states["python"] = OK if settings.python == "sample" else _SWITCHED_OFF

    @property
    def states(self) -> Fields:
        return self._context.states.copy()

    @property
    def is_live(self) -> bool:
        """Whether what it records now will be in the trace."""
        return not self.capture.has_ended() and self.capture.control.damage() != layout.DAMAGE_TO_SPOOL

    def is_of(self, capture_id: str, control: core.Control | None) -> bool:
        """A capture whose files were deleted keeps its id, but goes on as a new recording."""
        mine = (self.capture.id, self.capture.control.generation())
        return control is not None and mine == (capture_id, control.generation())

    def begin(self, current: Fields) -> None:
        self.has_begun = True
        # Before the collectors, so that this process is in the trace however soon it ends.
        self.refresh(current)
        self._context.finish = self._finish
        self._collectors = [kind(self._context) for kind in _COLLECTORS]
        for collector in self._collectors:
            try:
                state = collector.start()
            except Exception as error:
                state = f"it failed to start: {describe(error)}"
                diagnostics.report_bug(collector.name, error)
            if state:
                self._context.set_state(collector.name, state)

    def refresh(self, current: Fields) -> None:
        """Notes what has changed about this process."""
        if current == self._noted:
            return
        if self._note(self._first_fields() | current if self._noted is None else current):
            self._noted = current

    def _first_fields(self) -> Fields:
        fields = self._identity.fixed | {"rate": str(self.settings.rate_hz), "python": self.settings.python}
        if (
            self._has_missed_marks
        ):  # so the export dates the recording from here, and not from the first sample
            fields["missed_marks"] = "1"
        return fields | {f"collector.{name}": state for name, state in self.states.items()}

    def note_lack_of_samples(self, reason: str) -> None:
        if self.settings.python == "sample" and self.states["python"] != reason:
            self._context.set_state("python", reason)

    def note_fork(self, began_ns: int, overran: bool) -> None:
        if not self.capture.has_ended():
            self._recorder.note(layout.FORK, layout.FORK_BODY.pack(began_ns, overran))

    def note_exit(self) -> None:
        """The recorder stays on: exit handlers that run after ours may still have spans."""
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self._note({"interrupted": "1"})
        self._note_leaving("exit")
        self._stop_collectors()

    def _finish(self) -> None:
        """The last wanted step has ended. We hold no lock, so leave the collectors to the next work."""
        self._note_leaving("steps")
        self._recorder.close()
        self._context.is_finished = True
        core.leave_capture(os.fsencode(self.capture.id), b"")
        core.call_work_by(0)

    def end(self, why: str) -> None:
        if self.has_begun:
            self._note_leaving(why)
        self._recorder.close()
        self._stop_collectors()

    def abandon(self) -> None:
        """In a forked child, for its copy of the parent's recording. It writes nothing."""
        self._context.detach()
        for collector in self._collectors:
            collector.abandon()

    def _stop_collectors(self) -> None:
        self._context.detach()
        collectors, self._collectors = self._collectors, []
        for collector in collectors:
            collector.stop()

    def _note_leaving(self, why: str) -> None:
        self._note(self._identity.current() | {"left": why})

    def _note(self, fields: Fields) -> bool:
        return self._recorder.note(layout.PROCESS, pack_fields(fields))
