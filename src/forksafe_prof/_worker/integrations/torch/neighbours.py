"""What our use of torch's profiler must keep clear of: compiled code, and the program's own profilers."""

from __future__ import annotations

import gc
import sys
from _weakref import ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

# Other parts of torch may call Python while their C++ has a profiler range open, or while a compiler traces.
# It is not safe to start or stop a profiler then. These parts do neither.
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
    """Whether every frame of torch's on this thread's stack is from one of `_PLAIN_MODULES`."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith("torch.") and not module.startswith(_PLAIN_MODULES):
            return False
        frame = frame.f_back
    return True


def is_profiler_under_way(module: Any) -> bool:
    """Finds a profiler that the program began before arming. During warm-up, only its object shows it."""
    found = (vars(it) for it in gc.get_referrers(module.profile) if type(it) is module.profile)
    return module._is_profiler_enabled or any(
        it.get("entered") and not it.get("kineto_results") for it in found
    )


class UserProfilers:
    """The program's own profilers, from creation until stop: a schedule can switch one on at any time."""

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
