"""How far the system's other clocks are ahead of ours."""

from __future__ import annotations

# Bound now, so that a runtime thread does not call what the host's tests put in its place.
from time import CLOCK_BOOTTIME, CLOCK_REALTIME, clock_gettime_ns

from forksafe_prof._native import core

_TRIES = 3


def wall_less_monotonic_ns() -> int:
    return _lead_ns(CLOCK_REALTIME)


def suspended_ns() -> int:
    """Since the boot. Never less than the truth."""
    return _lead_ns(CLOCK_BOOTTIME)


def _lead_ns(clock: int) -> int:
    """A process can lose its core between two readings. Ours is read first, so that can only add."""
    return min(-core.now_ns() + clock_gettime_ns(clock) for _ in range(_TRIES))
