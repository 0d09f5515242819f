"""One process's part in one capture: its recorder and its collectors."""

from __future__ import annotations

import os

from forksafe_prof import _diagnostics, _fields
from forksafe_prof._collectors.contract import Collector, Context
from forksafe_prof._collectors.gc_pauses import GcPauses
from forksafe_prof._collectors.samples import Samples
from forksafe_prof._errors import describe
from forksafe_prof._fields import Fields
from forksafe_prof._native import core
from forksafe_prof._spool import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from forksafe_prof._fork.threads import Threads
    from forksafe_prof._runtime.identity import Identity
    from forksafe_prof._settings import Settings
    from forksafe_prof._spool.capture import Capture

_COLLECTORS = (Samples, GcPauses)
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class Recording:
    """Spans are recorded from its creation. It leaves no other mark on the spool until `begin`."""

    def __init__(self, capture: Capture, identity: Identity, settings: Settings, threads: Threads) -> None:
        self.capture = capture
        self.settings = settings
        self.states: Fields = {}
        self.has_begun = False
        self._identity = identity
        self._noted_role = ""
        self._is_introduced = False
        prefix = os.fsencode(f"{capture.path}/{identity.id}")
        self._recorder = core.Recorder(
            capture.control, prefix, identity.ppid, identity.birth_ns, identity.namespace
        )
        self._threads = threads
        self._collectors: list[Collector] = []

    def begin(self) -> None:
        self.has_begun = True
        # Before the collectors, so that this process is in the trace however soon it ends.
        self.refresh()
        context = Context(self._recorder, self.settings, self._threads, self.refresh)
        self._collectors = [kind(context) for kind in _COLLECTORS]
        for collector in self._collectors:
            try:
                self.states[collector.name] = collector.start()
            except Exception as error:
                self.states[collector.name] = f"it failed to start: {describe(error)}"
                _diagnostics.report_bug(collector.name, error)
        self._note(self._states_as_fields())

    def refresh(self) -> None:
        """Notes the role if it has changed. Any thread may call it: the next call mends a race."""
        role = self._identity.role
        if not self._is_introduced:
            fields = self._identity.for_spool() | {"package": _PACKAGE, "rate": str(self.settings.rate_hz)}
            self._is_introduced = self._note(fields | self._states_as_fields())
            self._noted_role = fields["role"]
        elif role != self._noted_role and self._note({"role": role}):
            self._noted_role = role

    def note_fork(self, began_ns: int, overran: bool) -> None:
        if not self.capture.has_ended():
            self._recorder.note(layout.FORK, layout.FORK_BODY.pack(began_ns, overran))

    def note_exit(self) -> None:
        """The recorder stays on: exit handlers that run after ours may still have spans."""
        self._note({"role": self._identity.role, "left": "exit"})
        self._stop_collectors()

    def end(self, why: str) -> None:
        if self.has_begun:
            self._note({"role": self._identity.role, "left": why})
        self._recorder.close()
        self._stop_collectors()

    def abandon(self) -> None:
        for collector in self._collectors:
            collector.abandon()

    def _stop_collectors(self) -> None:
        collectors, self._collectors = self._collectors, []
        for collector in collectors:
            collector.stop()

    def _states_as_fields(self) -> Fields:
        return {f"collector.{name}": state for name, state in self.states.copy().items()}

    def _note(self, fields: Fields) -> bool:
        return self._recorder.note(layout.PROCESS, _fields.pack(fields))
