"""The exporter's work: it measures the job while the command runs, and then writes the trace."""

import contextlib
import signal
import sys
from types import FrameType

from forksafe_prof._base.errors import FsprofError
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._cli.running.front import WaitForEnd
from forksafe_prof._cli.running.term import TermWatch
from forksafe_prof._cli.summary import CaptureSummary
from forksafe_prof._cli.terminal import say
from forksafe_prof._control.local.resources import ResourceMonitor
from forksafe_prof._native import core
from forksafe_prof._spool import owner
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.descendants import DescendantScan
from forksafe_prof._spool.observed import Observed

_SCAN_PERIOD_NS = 500 * MS_NS


def measure_and_export(
    directory: str, capture: Capture, path: str, per_process: bool, as_json: bool, wait_for_end: WaitForEnd
) -> None:
    descendants, monitor = DescendantScan(directory, capture, python_only=True), ResourceMonitor(capture, say)
    term = TermWatch()
    while not _watch(wait_for_end, capture, descendants, monitor, term):
        term.write_trace(capture, _observe(capture, descendants, monitor), path, per_process)
    owner.end(capture)
    observed, summary = _observe(capture, descendants, monitor), CaptureSummary()
    term.wants_trace()  # it may have come just before the end
    _obey_the_keyboard()
    try:
        result = summary.export(capture, observed, path, per_process, thins=True, is_hurried=term.has_come)
    except FsprofError as error:
        return say(str(error))
    term.remove_outdated(result.files)
    if not result.has_recording() and not any(process.outcome == "busy" for process in result.processes):
        result.notes.append(
            "no process was recorded; is forksafe-prof installed in the Python that the command uses? "
            "`fsprof doctor` checks this one"
        )
    with contextlib.suppress(KeyboardInterrupt):  # the trace is written
        summary.show(result, as_json, sys.stderr)
    return None


def _observe(capture: Capture, descendants: DescendantScan, monitor: ResourceMonitor) -> Observed:
    monitor.settle()
    observed = Observed()
    observed.programs = monitor.programs.all()
    with contextlib.suppress(FileNotFoundError):
        observed.processes = descendants.missing()
        observed.note_survivors(capture)
    return observed


def _watch(
    wait_for_end: WaitForEnd,
    capture: Capture,
    descendants: DescendantScan,
    monitor: ResourceMonitor,
    term: TermWatch,
) -> bool:
    """True once the command has ended; false if a trace is wanted before that."""
    wake_ns, scan_ns = 0, core.now_ns() + _SCAN_PERIOD_NS // 5
    while not wait_for_end(wake_ns - core.now_ns()):
        if term.wants_trace():
            return False
        wake_ns = core.now_ns() + SECOND_NS
        if not capture.has_ended():
            wake_ns = monitor.watch()
            if (began_ns := core.now_ns()) >= scan_ns:
                with contextlib.suppress(OSError):
                    descendants.scan()
                scan_ns = began_ns + max(_SCAN_PERIOD_NS, 20 * (core.now_ns() - began_ns))
    return True


def _obey_the_keyboard() -> None:
    """From now on Ctrl-C interrupts the export, and Ctrl-Z stops it. Earlier ones were for the command."""

    def interrupt_once(number: int, frame: FrameType | None) -> None:
        # The terminal and the front both send it, and the second would cut the clean-up short.
        signal.signal(signal.SIGINT, lambda number, frame: None)
        raise KeyboardInterrupt

    for number, handler in ((signal.SIGINT, interrupt_once), (signal.SIGTSTP, signal.SIG_DFL)):
        if signal.signal(number, signal.SIG_IGN) != signal.SIG_IGN:  # ignoring it discards a pending one
            signal.signal(number, handler)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
