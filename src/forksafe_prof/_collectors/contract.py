"""What every collector does."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from forksafe_prof._fork.threads import Threads
    from forksafe_prof._native import core
    from forksafe_prof._settings import Settings

OK = "ok"


class Context:
    def __init__(
        self, recorder: core.Recorder, settings: Settings, threads: Threads, heartbeat: Callable[[], None]
    ) -> None:
        self.recorder = recorder
        self.settings = settings
        self.threads = threads
        self.heartbeat = heartbeat  # cheap; lets a short-lived worker note its role before it ends


class Collector:
    """Serves one capture in one process. Its methods run under the fork guard, so none may wait."""

    name: str

    def __init__(self, context: Context) -> None:
        self._context = context

    def start(self) -> str:
        """Returns OK, or why it gives nothing or less."""
        raise NotImplementedError

    def stop(self) -> None:
        """Also called if `start` failed."""

    def abandon(self) -> None:
        """In a forked child: undo what the parent's collector left in the interpreter, and no more."""
