"""The few C calls that the standard library does not offer."""

import ctypes
import os
import signal
import struct
import time

_libc = ctypes.CDLL(None, use_errno=True)
_timers = _libc if hasattr(_libc, "timer_create") else ctypes.CDLL("librt.so.1", use_errno=True)
_PR_SET_CHILD_SUBREAPER = 36

# Neither runs Python's fork hooks.
fork_without_gil = _libc.fork
fork_with_gil = ctypes.PyDLL(None).fork


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def adopt_orphans() -> None:
    """Descendants that lose their parent become our children, so none escapes being counted."""
    _check(_libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def sigkill_after(delay_us: int) -> None:
    """From a kernel timer, so that it lands on any instruction and not between two bytecodes."""
    timer = ctypes.c_void_p()
    event = struct.pack("Pii", 0, signal.SIGKILL, 0).ljust(64, b"\0")
    _check(_timers.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)))
    _check(_timers.timer_settime(timer, 0, struct.pack("4l", 0, 0, 0, delay_us * 1000), None))


def segfault() -> None:
    ctypes.string_at(0)
