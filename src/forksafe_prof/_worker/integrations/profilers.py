"""Other GPU profilers in the program: we leave CUPTI before one of them starts, and do not come back.

JAX's and Proton finalise CUPTI, which can crash a thread that is inside it and can leave it recording
nothing. torch's monitor changes how CUPTI lays out its records.
"""

from __future__ import annotations

from forksafe_prof._native import core
from forksafe_prof._worker.collectors.gpu.session import session as gpu
from forksafe_prof._worker.imports import ImportWatcher
from forksafe_prof._worker.integrations.contract import Integration
from forksafe_prof._worker.signatures import Misfit
from forksafe_prof._worker.wrapping import patch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_JAX = "JAX's profiler"
_MONITOR = "torch's CUPTI monitor"
# From torch 2.14. It may refuse a CUPTI that has run for us, and it is imported only to be used.
_EXCLUSIVE_MONITOR = "torch.profiler._cupti.monitor"
# By module: the profiler, and each function there that is called before it starts CUPTI.
_STARTS = {
    "jax._src.profiler": (_JAX, ("start_trace", "start_server", "PGLEProfiler.__init__")),
    "jax.profiler": (_JAX, ("start_trace", "start_server")),  # its copies, if it was imported before arming
    "jax.experimental.mosaic.gpu.profiler": (_JAX, ("Cupti.measure",)),
    "triton.profiler.profile": ("Proton", ("libproton.start",)),
    "torch.profiler._cupti_monitor": (_MONITOR, ("CuptiMonitor.start",)),  # torch 2.13
    _EXCLUSIVE_MONITOR: (_MONITOR, ("CuptiMonitor._ensure_subscribed",)),
}


def _attacher(profiler: str, functions: tuple[str, ...]) -> Callable[[Any], None]:
    reason = f"it gave way to {profiler}, and does not use CUPTI again"

    def leave() -> None:
        gpu.give_way(reason, for_good=True)

    def attach(module: Any) -> None:
        if module.__name__ == _EXCLUSIVE_MONITOR:
            gpu.give_way_without_waiting(reason, for_good=True)
        for function in functions:
            path, _, name = function.rpartition(".")
            owner = vars(module).get(path) if path else module
            try:
                if owner is None:
                    raise Misfit(path)
                if not isinstance(vars(owner).get(name), core.Wrapper):
                    patch(owner, name, leave)
            except Misfit:
                unseen = f"it cannot tell when this release of {profiler} starts, so it does not use CUPTI"
                gpu.give_way_without_waiting(unseen, for_good=True)

    return attach


class ProfilersIntegration(Integration):
    def __init__(self) -> None:
        self._watcher = ImportWatcher({module: _attacher(*start) for module, start in _STARTS.items()})

    def install(self, on_new_role: Callable[[], None]) -> None:
        if core.gpu_has_driver():
            self._watcher.install_if_present()

    def poll(self) -> None:
        if core.gpu_has_driver():
            self._watcher.install_if_loaded()

    def uninstall(self) -> None:
        self._watcher.uninstall()
