"""gevent: lists its greenlets for the reader, and keeps the children of its `subprocess` out of traces."""

from __future__ import annotations

import gc
import sys

from forksafe_prof._base import diagnostics
from forksafe_prof._native import core
from forksafe_prof._worker.imports import ImportWatcher, module_globals
from forksafe_prof._worker.integrations.contract import Integration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_SUBPROCESS = "gevent.subprocess"


def _instances(class_: type, *referents: object) -> list[Any]:
    """Those that refer to any of the referents. isinstance() could run a proxy's code."""
    return [found for found in gc.get_referrers(*referents) if issubclass(type(found), class_)]


def _note_earlier_greenlets(note: Callable[..., None]) -> None:
    hub_class, greenlet_class = module_globals("gevent.hub")["Hub"], module_globals("greenlet")["greenlet"]
    for hub in _instances(hub_class, hub_class, *hub_class.__subclasses__()):
        for greenlet in _instances(greenlet_class, hub):
            if greenlet.parent is hub and not hub.dead:
                note(greenlet, hub.thread_ident)


class GeventIntegration(Integration):
    def __init__(self) -> None:
        self._watcher = ImportWatcher({"gevent": self._attach})
        self._is_late = False  # gevent was imported before we began to watch for it

    def install(self, on_new_role: Callable[[], None]) -> None:
        self._is_late = "gevent" in sys.modules
        self._watcher.install_if_present()

    def poll(self) -> None:
        self._is_late = self._is_late or not self._watcher.is_installed
        self._watcher.install_if_loaded()

    def uninstall(self) -> None:
        self._watcher.uninstall()

    def _attach(self, gevent: Any) -> None:
        note = core.begin_greenlets()
        try:
            gevent.Greenlet.add_spawn_callback(note)
            if self._is_late:
                _note_earlier_greenlets(note)
        except (AttributeError, KeyError, TypeError) as error:
            diagnostics.report_bug("listing gevent's greenlets", error)

    def is_about_to_exec(self) -> bool:
        """gevent starts a subprocess with a plain os.fork(), and then runs Python until the exec."""
        frame: FrameType | None = sys._getframe() if _SUBPROCESS in sys.modules else None
        while frame:
            if frame.f_code.co_name == "_execute_child" and frame.f_globals.get("__name__") == _SUBPROCESS:
                return True
            frame = frame.f_back
        return False
