"""gunicorn: numbers its workers, which are plain forks of the master, in the order of their birth."""

from __future__ import annotations

import os
import sys

from forksafe_prof._worker.integrations.contract import Integration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

# By module and name: the functions that fork. A child never returns from one that makes a worker.
_WORKER_MAKERS = {
    ("gunicorn.arbiter", "spawn_worker"): "gunicorn worker",
    ("gunicorn.dirty.arbiter", "spawn_worker"): "gunicorn dirty worker",
}
_MASTER_MAKERS = (("gunicorn.util", "daemonize"), ("gunicorn.arbiter", "spawn_dirty_arbiter"))
_MASTER = "launcher"


class GunicornIntegration(Integration):
    def __init__(self) -> None:
        self._role: str | None = None

    def identify(self, program: str) -> None:
        """The application can arm it too: in a worker, or with --preload in the master."""
        if "gunicorn" in sys.modules:
            self._role = self._role or _role_by_stack((*_MASTER_MAKERS, ("gunicorn.app.base", "run")))
        elif program == "gunicorn":
            self._role = _MASTER

    def reset_in_child(self) -> None:
        self._role = _role_by_stack(_MASTER_MAKERS) if "gunicorn" in sys.modules else None

    def role(self, so_far: str | None) -> str | None:
        return so_far or self._role


def _role_by_stack(of_master: tuple[tuple[str, str], ...]) -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame:
        function = (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
        if function in of_master:
            return _MASTER
        if function in _WORKER_MAKERS:
            worker = frame.f_locals.get("worker")
            # A worker's own children have this frame too. Its pid is a text until the fork has returned.
            pid, age = getattr(worker, "pid", 0), getattr(worker, "age", None)
            is_this_process = isinstance(pid, str) or pid == os.getpid()
            return f"{_WORKER_MAKERS[function]} {age}" if is_this_process and age is not None else None
        frame = frame.f_back
    return None
