"""Counts steps from optimizer steps, until the program calls `step()` itself."""

from __future__ import annotations

import sys
from _weakref import ref

from forksafe_prof._collectors.wrapping import CALLER_DEPTH, wrap
from forksafe_prof._native import core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_NESTING_FRAMES = 16


class StepFinder:
    """A step ends when an optimizer steps for the second time, so several in one iteration count once."""

    def __init__(self) -> None:
        self._stepped: list[ref[object]] = []  # since the last boundary, and at it

    def is_boundary(self, optimizer: object) -> bool:
        alive = [found for found in (weak() for weak in self._stepped) if found is not None]
        boundary = not alive or any(found is optimizer for found in alive)
        self._stepped = [ref(found) for found in ([optimizer] if boundary else [*alive, optimizer])]
        return boundary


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
