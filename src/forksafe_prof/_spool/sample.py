"""What a worker's sample records mean, whichever version of the spool holds them."""

from typing import NamedTuple

RUNNING = "running"
WAITS = ("core", "gil", "lock", "pipe", "socket", "disk", "child", "sleep", "other")


class SampledFrame(NamedTuple):
    name: str
    file: str
    first_line: int
    line: int = 0  # the one that was running; 0 if it is not known


class Sample(NamedTuple):
    """One thread, over a stretch of time. A thread's samples come in order and do not overlap."""

    tid: int
    since_ns: int
    until_ns: int
    frames: tuple[SampledFrame, ...]  # outermost first; empty for a native thread
    running_ns: int  # of the stretch; the rest of it was spent in `wait`
    wait: str = "other"  # one of WAITS
    subject: str = ""  # which lock, pipe, socket or child, or who held the GIL, in words; empty if unknown
    holds_gil: bool = False
    is_native: bool = False  # it is not a thread of Python's
    native_ns: int = 0  # the CPU time of the native threads that worked for this Python thread meanwhile
    cut_at: int = 0
    cut: int = 0  # this many frames are left out before frames[cut_at]
    is_torn: bool = False  # its outer frames may be missing or wrong
    tasks: int = 0  # roughly how many unfinished tasks or greenlets its event loop has; 0 if unknown
    has_woken: bool = False  # it ran at about `since_ns`, though it was found blocked
