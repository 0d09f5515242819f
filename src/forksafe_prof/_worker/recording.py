"""One process's part in one capture: its recorder and its collectors."""

from __future__ import annotations

import os

from forksafe_prof._base import PACKAGE_FOLDER, diagnostics
from forksafe_prof._base.errors import describe
from forksafe_prof._base.fields import Fields, pack_fields
from forksafe_prof._native import core
from forksafe_prof._spool import layout
from forksafe_prof._worker.collectors.calls import Calls
from forksafe_prof._worker.collectors.contract import Collector, Context
from forksafe_prof._worker.collectors.gc_pauses import GcPauses
from forksafe_prof._worker.collectors.gpu.session import Gpu
from forksafe_prof._worker.collectors.samples import Samples
from forksafe_prof._worker.collectors.steps import Steps
from forksafe_prof._worker.integrations.table import INTEGRATIONS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from forksafe_prof._base.settings import Settings
    from forksafe_prof._spool.capture import Capture
    from forksafe_prof._worker.fork.threads import Threads
    from forksafe_prof._worker.identity import Identity

# They start, and stop, in this order.
_COLLECTORS = (Samples, Calls, GcPauses, Steps, *(kind for it in INTEGRATIONS for kind in it.collectors), Gpu)


class Recording:
    """Records spans from its creation, and writes nothing else until `begin`.

    So a forked child that only goes on to exec leaves no file in the spool.
    """

    def __init__(self, capture: Capture, identity: Identity, settings: Settings, threads: Threads) -> None:
        self.capture = capture
        self.settings = settings
        self.has_begun = False
        self._identity = identity
        self._noted: Fields | None = None
        self._role_version: object = None
        prefix = f"{capture.path}/{identity.id}"

        def new_writer(number: int) -> core.Recorder:
            origin = (identity.ppid, identity.birth_ns, identity.namespace)
            return core.Recorder(capture.control, os.fsencode(prefix), *origin, number)

        self._context = Context(capture, settings, threads, INTEGRATIONS, prefix, new_writer)
        self._recorder = self._context.recorder
        self._collectors: list[Collector] = []

    @property
    def states(self) -> Fields:
        return self._context.states.copy()

    @property
    def is_finished(self) -> bool:
        return self._context.is_finished

    def begin(self) -> None:
        self.has_begun = True
        # Before the collectors, so that this process is in the trace however soon it ends.
        self.refresh()
        self._context.check_role, self._context.finish = self._check_role, self._finish
        self._collectors = [kind(self._context) for kind in _COLLECTORS]
        for collector in self._collectors:
            try:
                state = collector.start()
            except Exception as error:
                state = f"it failed to start: {describe(error)}"
                diagnostics.report_bug(collector.name, error)
            if state:
                self._context.set_state(collector.name, state)

    def refresh(self) -> None:
        """Notes what has changed about this process.

        Any thread may call it, with no lock. If two race and the older facts win, the next call mends it.
        """
        fields = current = self._identity.current()
        if current == self._noted:
            return
        if self._noted is None:
            fields = current | self._identity.for_spool() | self._own_fields()
        if self._note(fields):
            self._noted = current

    def _check_role(self) -> None:
        """Notes a new name at once, since a short-lived worker may end before the config thread's next tick.

        It runs with each sample, while the program waits, so it does the cheap check first.
        """
        version = self._identity.role_version()
        if version != self._role_version:
            self._role_version = version
            self.refresh()

    def _own_fields(self) -> Fields:
        fields = {
            "package": PACKAGE_FOLDER,
            "rate": str(self.settings.rate_hz),
            "python": self.settings.python,
        }
        return fields | {f"collector.{name}": state for name, state in self.states.items()}

    def note_fork(self, began_ns: int, overran: bool) -> None:
        if not self.capture.has_ended():
            self._recorder.note(layout.FORK, layout.FORK_BODY.pack(began_ns, overran))

    def note_exit(self) -> None:
        """The recorder stays on: exit handlers that run after ours may still have spans."""
        self._note_leaving("exit")
        self._stop_collectors()

    def _finish(self) -> None:
        """The last wanted step has ended. We hold no lock, so leave the collectors to the config thread."""
        self._note_leaving("steps")
        self._recorder.close()
        self._context.is_finished = True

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
