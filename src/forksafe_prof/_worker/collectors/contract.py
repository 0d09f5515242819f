"""What every collector does."""

from __future__ import annotations

from forksafe_prof._base.fields import pack_fields
from forksafe_prof._native import core
from forksafe_prof._spool import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from forksafe_prof._base.settings import Settings
    from forksafe_prof._spool.capture import Capture
    from forksafe_prof._worker.integrations.contract import Integration
    from forksafe_prof._worker.polls import Polls


class Context:
    """What the collectors of one recording share."""

    def __init__(
        self,
        capture: Capture,
        settings: Settings,
        polls: Polls,
        integrations: tuple[Integration, ...],
        spool_prefix: str,
        new_writer: Callable[[int], core.Recorder],
    ) -> None:
        self.capture = capture
        self.settings = settings
        self.polls = polls
        self.integrations = integrations
        self.spool_prefix = spool_prefix  # of this worker's files
        self.new_writer = new_writer
        self.recorder = new_writer(0)
        self.states: dict[str, str] = {}
        self.awaits_step = False  # a capture by steps has yet to reach its first boundary here
        self.is_finished = False  # it has all the steps that were asked for
        # The recording sets this while the collectors run.
        self.finish: Callable[[], None] = _nothing  # ends this process's part, when it has all its steps

    def set_state(self, collector: str, state: str, writer: core.Recorder | None = None) -> None:
        """For `collectors.NAME`, in `status()` and in the trace."""
        self.states[collector] = state
        (writer or self.recorder).note(layout.PROCESS, pack_fields({f"collector.{collector}": state}))

    def detach(self) -> None:
        """Breaks the reference cycle with the recording: an idle program may never collect garbage."""
        self.finish = _nothing


def _nothing() -> None:
    pass


class Collector:
    """Serves one capture in one process. Its methods run under the fork guard, so none may wait."""

    name: str

    def __init__(self, context: Context) -> None:
        self._context = context

    def start(self) -> str | None:
        """Returns its state: OK, or why it records less than was asked. None leaves the state as it is."""
        raise NotImplementedError

    def stop(self) -> None:
        """Also called if `start` failed."""

    def abandon(self) -> None:
        """In a forked child: undo what the parent's collector left in the interpreter, and no more."""
