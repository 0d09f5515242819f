"""The *front*: the process that the caller of `fsprof run` started, and takes for the command.

The trace must be written before the caller sees the end, so the front cannot simply become the command. It
does as little as it can, because the command dies with it. Its children are:

    the command
    two witnesses   one in our process group and one outside it, which show who else a signal was sent to
    the exporter    which measures the job and writes the trace, and whose death harms nobody

All but the command keep every signal blocked.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Mapping

from forksafe_prof._base import procfs
from forksafe_prof._cli.running import linux, witness
from forksafe_prof._cli.running.child import STDERR, Child, close_descriptors, reserve_standard_descriptors
from forksafe_prof._cli.running.command import CannotRunError, Command, forbid_core_dump, raise_by_default
from forksafe_prof._cli.running.foreground import LOOK_PERIOD_NS, WANTS_TERMINAL, Foreground
from forksafe_prof._cli.running.relay import Relay

WaitForEnd = Callable[[int], bool]  # waits at most this many nanoseconds; true once the command has ended
_STOPPED_POLL_S = 0.1


def block_signals() -> None:
    """From here on none is lost: each is passed on, or stays pending for `Command.become`."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # while it is ignored, exit statuses are thrown away
    signal.pthread_sigmask(signal.SIG_BLOCK, linux.CATCHABLE)


class Front:
    def __init__(
        self, command: Command, environment: Mapping[str, str], export: Callable[[WaitForEnd], None]
    ) -> None:
        """Forks the children. The command starts only in `run`, so after an error here it has not run."""
        reserve_standard_descriptors()
        self._queue = linux.SignalQueue()
        self._ended = os.eventfd(0)
        # The command waits until every other process has closed this pipe, and so is ready.
        gate, self._gate_writer = os.pipe()

        def run_command() -> None:
            os.close(self._gate_writer)
            os.read(gate, 1)
            command.become(environment)

        def run_exporter() -> None:
            close_descriptors(but=(STDERR, self._ended))
            forbid_core_dump()
            export(lambda timeout_ns: linux.wait_readable(self._ended, timeout_ns))

        with contextlib.ExitStack() as on_error:

            def started(child: Child) -> Child:
                on_error.callback(child.kill)
                return child

            self._command = started(Child(run_command))
            inside, outside = map(started, witness.start(self._command.pid, command.argv))
            self._exporter = started(Child(run_exporter))
            on_error.pop_all()
        self._witnesses = (inside, outside)
        self._foreground = Foreground(self._command, command.argv)
        self._relay = Relay(self._queue, self._command, inside.pid, outside.pid, self._handles)
        self._stopped_by = 0  # the signal that has stopped the command, until we have stopped too

    def run(self) -> int:
        """Returns the command's exit code. Next, call `finish_export`, unless this raised CannotRunError."""
        self._relay.pass_on_pending()
        close_descriptors(but=(STDERR, self._ended, self._queue.descriptor, self._foreground.terminal))
        while True:
            self._reap()
            self._share_terminal()
            if self._command.exit_code is not None and not self._relay.has_any_from_command():
                break
            if self._stopped_by and self._relay.is_idle():
                self._stop_with_command()
            else:
                self._relay.step(LOOK_PERIOD_NS if self._foreground.terminal else None)
        if self._foreground.witness:
            self._relay.await_reports(self._foreground.witness.pid)  # a Ctrl-C may have ended the command
        self._foreground.end()
        if self._command.error:
            for helper in (*self._witnesses, self._exporter):
                helper.kill()
            raise CannotRunError(self._command.error, self._command.exit_code)
        return self._command.exit_code

    def finish_export(self) -> str:
        """Waits for the exporter. Returns what became of it if it failed, and otherwise nothing."""
        self._queue.take(0)  # these were meant for the command
        os.eventfd_write(self._ended, 1)
        for helper in self._witnesses:
            helper.kill()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
        while True:
            self._reap()
            if (exit_code := self._exporter.exit_code) is not None:
                break
            if any(received.number == signal.SIGINT for received in self._queue.take(None)):
                self._exporter.send(signal.SIGINT)
        if exit_code < 0:
            hint = ", perhaps for lack of memory" if exit_code == -signal.SIGKILL else ""
            return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"
        return f"failed ({self._exporter.error or f'exit status {exit_code}'})" if exit_code else ""

    def _handles(self, received: linux.Signal) -> bool:
        if received.number == signal.SIGTERM:  # it may have been for us alone, and a KILL may follow
            self._exporter.send(signal.SIGTERM)
        return self._foreground.handles(received)

    def _reap(self) -> None:
        """Any child at all: as pid 1 of a container, we inherit every orphan."""
        ours = (self._command, self._exporter, *self._witnesses, self._foreground.witness)
        children = {child.pid: child for child in ours if child}
        with contextlib.suppress(ChildProcessError):
            while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = change
                if not (child := children.get(pid)) or child.exit_code is not None:
                    continue
                if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                    child.exit_code = os.waitstatus_to_exitcode(status)
                if child is self._command:
                    self._stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else 0
                elif os.WIFSTOPPED(status):
                    child.send(signal.SIGCONT)  # whoever stopped the whole group may continue only us

    def _share_terminal(self) -> None:
        may_run = self._command.exit_code is None and self._stopped_by in (0, *WANTS_TERMINAL)
        if may_run and self._foreground.share(is_command_waiting=bool(self._stopped_by)):
            self._stopped_by = 0

    def _stop_with_command(self) -> None:
        """Lets our caller see the stop, as a shell must after Ctrl-Z. Returns once we are continued."""
        front, number = os.getpid(), self._stopped_by

        def continue_front() -> None:
            """Somebody may continue or kill the command alone, which a stopped front cannot notice."""
            while True:
                time.sleep(_STOPPED_POLL_S)
                if not (found := procfs.stat(self._command.pid)) or found.state not in "Tt":
                    os.kill(front, signal.SIGCONT)

        try:
            watcher = Child(continue_front)
        except OSError:
            self._stopped_by = 0
            return
        if signal.SIGCONT not in signal.sigpending():  # our stop would discard it
            self._stopped_by = 0
            self._foreground.stop_pipeline(number)
            raise_by_default(number)
            if number == signal.SIGTSTP and signal.SIGCONT not in signal.sigpending():
                # The kernel did not stop us, since no shell is there to continue our group.
                self._relay.send_to_commands_own_group(signal.SIGCONT)
        watcher.kill()
        self._relay.receive(0, but_from=watcher.pid)
