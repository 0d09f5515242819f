"""Counts steps from optimizer steps, until the program calls `step()` itself."""

from __future__ import annotations

import sys
from _weakref import ref

from forksafe_prof._native import core
from forksafe_prof._worker.wrapping import CALLER_DEPTH, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_NESTING_FRAMES = 16


class StepFinder:
    """A step ends when an optimizer steps for the second time, so several in one iteration count once."""

    def __init__(self) -> None:
        self._stepped: dict[int, ref[object]] = {}  # since the last boundary, and at it

    def is_boundary(self, optimizer: object) -> bool:
        known = self._stepped.get(id(optimizer))
        # If the program makes a new optimizer for each iteration, none steps twice. So it is a boundary too
        # when all those that stepped have been freed.
        boundary = (known and known() is optimizer) or all(weak() is None for weak in self._stepped.values())
        if boundary:
            self._stepped = {}
        self._stepped[id(optimizer)] = ref(optimizer)
        return bool(boundary)


_finder = StepFinder()


def attach(module: Any) -> None:
    module.register_optimizer_step_post_hook(wrap(None, _after_step))


def _after_step(optimizer: object, *details: object) -> None:
    if not _is_nested(sys._getframe(CALLER_DEPTH)) and _finder.is_boundary(optimizer):
        core.infer_step()


def _is_nested(stepping: FrameType) -> bool:
    """A subclass that calls super().step(), or an optimizer that wraps another, runs the hook twice."""
    code, frame = stepping.f_code, stepping.f_back
    for _ in range(_NESTING_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_qualname == code.co_qualname and frame.f_code.co_filename == code.co_filename:
            return True
        frame = frame.f_back
    return False
