"""How multiprocessing's children end, for collectors that hold events in memory."""

from __future__ import annotations

import sys

from forksafe_prof._native import core
from forksafe_prof._worker.imports import module_globals
from forksafe_prof._worker.wrapping import patch, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Finalizer:
    """Those children skip atexit, and forget the finalizers that were made before they began."""

    def __init__(self, action: Callable[[], None], priority: int) -> None:
        self._action = action
        self._priority = priority
        self._registered: Any = None

    def ensure(self) -> None:
        tools = module_globals("multiprocessing.util")
        if "Finalize" in tools and not (self._registered and self._registered.still_active()):
            self._registered = tools["Finalize"](
                None, core.shielded(self._action), exitpriority=self._priority
            )
            tools["register_after_fork"](self._registered, lambda _: self.ensure())


def when_child_ends(action: Callable[[], None]) -> None:
    """For a finalizer. Some Pythons run those before they wait for the child's other threads.

    The main process runs them too, but has more of the host's exit handlers to come, and then our own.
    """
    if module_globals("multiprocessing.process").get("_parent_process") is None:
        return
    threading = sys.modules["threading"]
    if any(not it.daemon and it is not threading.current_thread() for it in threading.enumerate()):
        patch(threading, "_shutdown", None, lambda *args: action())
    else:
        action()


def before_each_pool_result(action: Callable[[], None]) -> None:
    """In a Pool's worker, which `with Pool()` terminates as soon as its last result has been sent."""
    process = module_globals("multiprocessing.process").get("_current_process")
    worker = module_globals("multiprocessing.pool").get("worker")
    if worker and getattr(process, "_target", None) is worker:
        # On this one connection, so that no class of the host's changes.
        results = vars(process)["_args"][1]._writer
        if "send_bytes" not in vars(results):
            results.send_bytes = wrap(results.send_bytes, lambda *args: action())
