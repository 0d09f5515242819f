"""A TERM is often followed by a KILL of every process. So if the command outlives it, a trace is written."""

import contextlib
import os
import signal

from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.output import check_replaceable
from forksafe_prof._base.units import NEVER_NS, SECOND_NS
from forksafe_prof._cli.running.command import say_if_possible
from forksafe_prof._export.export import export_so_far, thin_at_end
from forksafe_prof._native import core
from forksafe_prof._spool import layout
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.observed import Observed

_GRACE_NS = SECOND_NS  # most commands have ended by then, and need only their last trace
_NOTE = "this trace was written after a TERM while the command still ran, and lacks all that came later"


class TermWatch:
    """For a process that has TERM blocked."""

    def __init__(self) -> None:
        self.has_come = False
        self._due_ns = NEVER_NS
        self._soonest_ns = 0
        self._files: list[str] = []

    def wants_trace(self) -> bool:
        now_ns = core.now_ns()
        if signal.SIGTERM in signal.sigpending():
            signal.sigwait({signal.SIGTERM})
            self.has_come = True
            self._due_ns = min(self._due_ns, max(now_ns + _GRACE_NS, self._soonest_ns))
        return now_ns >= self._due_ns

    def write_trace(self, capture: Capture, observed: Observed, path: str, per_process: bool) -> None:
        """Of the capture until now, which goes on."""
        began_ns = core.now_ns()
        try:
            thin_at_end(capture)  # first, or the copy's count of segments would have those that it removes
            files = export_so_far(_as_if_ended(capture), observed, path, per_process).files
            self.remove_outdated(files)
            news = f"the trace until now is in {files[0]}, and will be replaced at its end" if files else ""
        except (OSError, MemoryError, FsprofError) as error:
            news = f"the trace until now cannot be written: {describe(error)}"
        if news:
            say_if_possible(f"the command runs on after a TERM; {news}")
        # A program may take TERM for an everyday message, and must not be exported all the time for that.
        self._due_ns, self._soonest_ns = NEVER_NS, core.now_ns() + 2 * (core.now_ns() - began_ns)

    def remove_outdated(self, files: list[str]) -> None:
        """`files` are a later trace's. A worker that was folded since has no file, and must not keep one."""
        if files:
            for path in set(self._files).difference(files):
                with contextlib.suppress(OSError):
                    check_replaceable(path)
                    os.unlink(path)
            self._files = files


def _as_if_ended(capture: Capture) -> Capture:
    """With a control file of its own, which no worker sees."""
    path = f"{capture.path}/control.tmp"
    try:
        core.create_file(path, capture.control.read())
        copy = Capture(capture.path, core.Control(path))
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    copy.control.stop(layout.STOP_OWNER)
    copy.fields["note.term"] = _NOTE
    return copy
