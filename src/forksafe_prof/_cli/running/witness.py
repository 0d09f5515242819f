"""Processes that tell the front which signals they get. relay.py and foreground.py draw the conclusions.

The two that every run has also pass on a SIGKILL of the front, where the kernel cannot.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from forksafe_prof._base import procfs
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._cli.running import linux
from forksafe_prof._cli.running.child import Child, close_descriptors
from forksafe_prof._cli.running.linux import Signal
from forksafe_prof._native import core

# A report is a queued signal, so the front has one queue to wait on. With the highest number, it is taken
# after any signal that reached the front earlier.
_REPORT = signal.SIGRTMAX
_NUMBER_BITS = 7  # a report's value has the signal's number in these, and its sender above them
_SURVIVAL_DEADLINE_NS = 5 * SECOND_NS


def start(command_pid: int, argv: list[str]) -> Iterator[Child]:
    """Yields the witness inside our process group, and then the one outside it."""
    front, leads_group, seen_ns = os.getpid(), os.getpgrp() == os.getpid(), core.now_ns()
    reader, writer = os.pipe()  # by which the first says that it has outlived the front

    def inside() -> None:
        _report_while_alive(front, argv, writer)
        os.write(writer, b".")

    def outside() -> None:
        _report_while_alive(front, argv, reader)
        # The kernel has done this, unless the command changed its user or set a death signal of its own.
        if procfs.is_alive(command_pid, seen_ns):
            with contextlib.suppress(OSError):
                os.kill(command_pid, signal.SIGKILL)
        # If the whole group was killed, a group that the command has made goes too. relay.py says why.
        if leads_group and linux.wait_readable(reader, _SURVIVAL_DEADLINE_NS) and not os.read(reader, 1):
            os.killpg(command_pid, signal.SIGKILL)

    # SIGCONT, because no other signal that they survive would wake them if they have been stopped.
    yield Child(inside, at_parents_death=signal.SIGCONT)
    second = Child(outside, at_parents_death=signal.SIGCONT)
    os.setpgid(second.pid, second.pid)
    yield second


def start_in_group(group: int, argv: list[str]) -> Child:
    front = os.getpid()
    started = Child(lambda: _report_while_alive(front, argv, None))
    try:
        os.setpgid(started.pid, group)
    except OSError:
        started.kill()
        raise
    return started


def _report_while_alive(front: int, argv: list[str], kept_descriptor: int | None) -> None:
    # `pkill` must select a witness only if it selects the command too. So the title has the words that the
    # front shares with the command, and none that are fsprof's own.
    linux.set_title([os.path.basename(sys.orig_argv[0]), procfs.WITNESS_LABEL, *argv])
    close_descriptors(but=(kept_descriptor,))
    queue = linux.SignalQueue()
    while os.getppid() == front:
        for heard in queue.take(None):
            if heard.sender != front:
                value = heard.sender << _NUMBER_BITS | heard.number
                Signal(_REPORT, linux.SI_QUEUE, os.getpid(), value).send_to(front)


def read_report(report: Signal) -> Signal:
    """The signal that the witness got."""
    sender, number = divmod(report.value, 1 << _NUMBER_BITS)
    return Signal(number, linux.SI_USER, sender, 0)
