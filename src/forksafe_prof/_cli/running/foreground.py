"""Keeps the terminal with a command that makes a process group of its own, as `timeout` does.

Run directly from a shell, the command leads the foreground group already, so that call changes nothing. As
our child it lands in the background, where its first read of the terminal would stop it.

So its group gets the terminal. In a pipeline our group may need it too, as for `less`, and only one group can
have it. There it goes to whichever the kernel has last stopped for using it.
"""

import contextlib
import os
import signal
import stat

from forksafe_prof._base.units import MS_NS
from forksafe_prof._cli.running import witness
from forksafe_prof._cli.running.child import Child
from forksafe_prof._cli.running.linux import Signal

LOOK_PERIOD_NS = 100 * MS_NS  # nothing tells a parent that its child has changed its group
WANTS_TERMINAL = (signal.SIGTTIN, signal.SIGTTOU)
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH)


def _open_terminal() -> int | None:
    """Our terminal, if we lead our group. Otherwise the command would leave the foreground without us too."""
    if os.getpgrp() != os.getpid():
        return None
    try:
        return os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None


class Foreground:
    def __init__(self, command: Child, argv: list[str]) -> None:
        self.terminal = _open_terminal()
        self.witness: Child | None = None  # in a pipeline, once the command has a group: a member of that
        self._command = command
        self._argv = argv
        self._is_in_pipeline = any(stat.S_ISFIFO(os.fstat(number).st_mode) for number in range(3))

    def share(self, is_command_waiting: bool) -> bool:
        """Call it now and then while the command may run. True if this has continued the command."""
        group = self._command.pid
        if not self.terminal or os.getpgid(group) != group or os.getsid(group) == group:
            return False
        if self._is_in_pipeline and not self.witness:
            with contextlib.suppress(OSError):  # no process can be made, or it has just left the group
                self.witness = witness.start_in_group(group, self._argv)
                os.killpg(group, signal.SIGCONT)  # one that was stopped before now tries again
                return True
        return (is_command_waiting or not self._is_in_pipeline) and self._move(os.getpgrp(), group)

    def handles(self, received: Signal) -> bool:
        """Acts on a signal of the front's, if it is about the terminal. Then it is not for the command."""
        if not self.witness or received.number == signal.SIGCHLD:
            return False
        if received.sender == os.getpid():  # we sent it to our group
            return True
        if received.sender != self.witness.pid:
            return received.number in WANTS_TERMINAL and not received.sender and self._take_back()
        heard = witness.read_report(received)
        if heard.number in WANTS_TERMINAL and not heard.sender:
            self._move(os.getpgrp(), self._command.pid)
        elif heard.number in _FROM_TERMINAL and not heard.sender:
            os.killpg(0, heard.number)  # the rest of the pipeline would have had it too
        return True

    def stop_pipeline(self, number: int) -> None:
        """The command has been stopped. If the terminal did that, a shell waits for the rest to stop too."""
        if self.witness and number != signal.SIGSTOP and self._holder() != os.getpgrp():
            self._take_back()  # a pager restores the terminal's settings before it stops
            os.killpg(0, number)

    def end(self) -> None:
        if self.witness:
            self.witness.kill()
        self._take_back()

    def _take_back(self) -> bool:
        return self._move(self._command.pid, os.getpgrp())

    def _holder(self) -> int | None:
        with contextlib.suppress(OSError):  # it has hung up
            return os.tcgetpgrp(self.terminal) if self.terminal else None
        return None

    def _move(self, holder: int, group: int) -> bool:
        """Gives the terminal to a group. False if `holder` did not have it."""
        if self.terminal and self._holder() == holder:
            with contextlib.suppress(OSError):  # the group has ended, or is in another session
                os.tcsetpgrp(self.terminal, group)
                os.killpg(group, signal.SIGCONT)  # a member may have used it already
                return True
        return False
