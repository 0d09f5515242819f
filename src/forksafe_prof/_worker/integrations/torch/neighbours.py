"""What else in the host torch's profiler must keep clear of."""

from __future__ import annotations

import gc
import sys
from _weakref import ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

# Frames of these have no range of torch's C++ open below them, and no tracing compiler.
_PLAIN_MODULES = (
    "torch.amp.",
    "torch.distributed.elastic.",
    "torch.functional.",
    "torch.multiprocessing.",
    "torch.nn.",
    "torch.optim.",
    "torch._tensor.",
    "torch.utils._contextlib.",
    "torch.utils.data.",
)


def is_stack_plain() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith("torch.") and not module.startswith(_PLAIN_MODULES):
            return False
        frame = frame.f_back
    return True


def is_profiler_under_way(module: Any) -> bool:
    """For one that began before arming. In its warm-up, only the object shows it."""
    found = (vars(it) for it in gc.get_referrers(module.profile) if type(it) is module.profile)
    return module._is_profiler_enabled or any(
        it.get("entered") and not it.get("kineto_results") for it in found
    )


class UserProfilers:
    """Each counts from its creation until its stop: a schedule can switch it on in any place."""

    def __init__(self) -> None:
        self._live: dict[int, ref[object]] = {}

    def add(self, profiler: object) -> None:
        self._live[id(profiler)] = ref(profiler)

    def remove(self, profiler: object) -> None:
        self._live.pop(id(profiler), None)

    def __bool__(self) -> bool:
        for key, weak in self._live.copy().items():
            if weak() is None:
                self._live.pop(key, None)
        return bool(self._live)
