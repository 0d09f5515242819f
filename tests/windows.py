"""Timed captures that a stall cannot use up: a test asks for a long one, and ends it once it has enough."""

import mmap
import time
from pathlib import Path

from forksafe_prof._base.errors import FormatError
from forksafe_prof._spool import layout
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.segments import Segment
from tests.support import HANG_S, wait_for

LONG_S = 600
SPAN, SAMPLE = layout.SPAN_BEGIN, layout.TICK
_END = 3  # which 8 bytes of the control file hold the deadline


def await_records(home, pids, kind=SPAN, timeout_s=HANG_S):
    """The capture under way, once each of these processes has records of that kind inside its window."""
    # A tick makes samples of the states before it. An idle process writes only one.
    writer, least = (layout.SAMPLE_WRITER, 1) if kind == SAMPLE else (0, 2)

    def find(pid):
        for path in home.glob(f"spools/*/{pid}-*-{writer}-*.seg"):
            try:
                capture, records = Capture(str(path.parent)), list(Segment(path.read_bytes()).records())
            except (FileNotFoundError, FormatError):
                continue  # it is being made, or removed
            inside = [ns for found, _, ns, _ in records if found == kind and ns > capture.start_ns]
            if len(inside) >= least and not capture.has_ended():
                return capture
        return None

    captures = [wait_for(lambda pid=pid: find(pid), timeout_s) for pid in pids]
    assert len({capture.id for capture in captures}) == 1
    return captures[0]


def await_reading(lab, pid):
    """Until the owner next reads that process's resources. It begins to once workers have answered."""

    def size():
        return sum(path.stat().st_size for path in lab.home.glob(f"spools/*/{pid}-*.res"))

    before = size()
    wait_for(lambda: size() > before)


def run_out(*captures, asked_s=LONG_S):
    """Checks their deadlines and brings them forward, so that each ends by itself. Returns the new length."""
    length_us = (time.monotonic_ns() - min(capture.start_ns for capture in captures)) // 1000
    for capture in captures:
        Path(capture.path, "control").chmod(0o600)
        with (
            Path(capture.path, "control").open("r+b") as file,
            mmap.mmap(file.fileno(), layout.CONTROL.size) as header,
            memoryview(header).cast("Q") as words,
        ):
            assert words[_END] - capture.start_ns == asked_s * 10**9
            words[_END] = capture.start_ns + 1000 * length_us
    return length_us
