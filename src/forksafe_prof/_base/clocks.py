"""How far the system's other clocks are ahead of ours."""

from __future__ import annotations

# Bound at import, so that our threads do not call a mock that the program's tests install later.
from time import CLOCK_BOOTTIME, CLOCK_REALTIME, clock_gettime_ns

from forksafe_prof._native import core

_TRIES = 3


def wall_less_monotonic_ns() -> int:
    return _lead_ns(CLOCK_REALTIME)


def boot_less_monotonic_ns() -> int:
    """The time that the machine has been suspended, plus our time namespace's offset. Never too small."""
    return _lead_ns(CLOCK_BOOTTIME)


def _lead_ns(clock: int) -> int:
    """How far `clock` is ahead of our monotonic clock.

    The process may be preempted between the two readings. Ours is read first, so a delay can only make the
    difference larger, and the smallest of a few tries is the most accurate.
    """
    return min(-core.now_ns() + clock_gettime_ns(clock) for _ in range(_TRIES))
