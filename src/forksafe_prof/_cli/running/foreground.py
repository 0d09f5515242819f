"""Keeps the terminal with a command that makes a process group of its own, as `timeout` does.

Run directly from a shell, the command leads the foreground group already, so that call changes nothing. As
our child it lands in the background, where its first read of the terminal would stop it.
"""

import contextlib
import os
import signal
import stat

from forksafe_prof._base.units import MS_NS

LOOK_PERIOD_NS = 100 * MS_NS  # nothing tells a parent that its child has changed its group


def open_terminal() -> int | None:
    """Our terminal, if we lead a group that can do without it. A pipeline's cannot: it may have `less`."""
    if os.getpgrp() != os.getpid() or any(stat.S_ISFIFO(os.fstat(number).st_mode) for number in range(3)):
        return None
    try:
        return os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None


def hand_over(terminal: int, command_pid: int) -> bool:
    """False if there was no need."""
    with contextlib.suppress(OSError):  # it has left the session, or the terminal has hung up
        if os.tcgetpgrp(terminal) == os.getpgrp() and os.getpgid(command_pid) == command_pid:
            os.tcsetpgrp(terminal, command_pid)
            os.killpg(command_pid, signal.SIGCONT)  # it may have read already
            return True
    return False


def take_back(terminal: int, command_pid: int) -> None:
    with contextlib.suppress(OSError):
        if os.tcgetpgrp(terminal) == command_pid:
            os.tcsetpgrp(terminal, os.getpgrp())
