"""Starts the user's command as our caller would have, and ends as the command did."""

import contextlib
import os
import resource
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

import psutil

from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._cli import terminal
from forksafe_prof._cli.running.linux import CATCHABLE

# Python ignores these before any code of ours runs, so what our caller had set is lost.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_CHANGED_BY_US = (signal.SIGINT, signal.SIGCHLD)


class CannotRunError(FsprofError):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Command:
    """Make it before changing any signal's handling: it notes what the command is to inherit."""

    def __init__(self, argv: Sequence[str]) -> None:
        self.argv = list(argv)
        self._blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._ignored = {number for number in _CHANGED_BY_US if signal.getsignal(number) == signal.SIG_IGN}

    def become(self, environment: Mapping[str, str]) -> NoReturn:
        """Replaces this process with the command. Pending signals take effect as they would in that."""
        for number in _IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_IGN)  # discards one that a failed write of ours left pending
            signal.signal(number, signal.SIG_DFL)
        for number in _CHANGED_BY_US:
            signal.signal(number, signal.SIG_IGN if number in self._ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._blocked)
        program = self.argv[0]
        try:
            os.execvpe(program, self.argv, _with_callers_locale(environment))
        except (OSError, ValueError) as error:
            hint = "; to run a script, put `python` before it" if program.endswith(".py") else ""
            exit_code = 127 if isinstance(error, FileNotFoundError) else 126
            raise CannotRunError(f"cannot run {program!r}: {describe(error)}{hint}", exit_code) from None


def _with_callers_locale(environment: Mapping[str, str]) -> Mapping[str, str]:
    """In the C locale, Python sets LC_CTYPE as it starts. That would change how the command treats text."""
    try:
        first = psutil.Process().environ()
    except (psutil.Error, OSError):
        return environment
    others = {name: value for name, value in environment.items() if name != "LC_CTYPE"}
    return others | ({"LC_CTYPE": first["LC_CTYPE"]} if "LC_CTYPE" in first else {})


def raise_by_default(number: int) -> None:
    """Has the signal end or stop this process. Pid 1 of a container is immune, so this may just return."""
    if number in CATCHABLE:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    if number in CATCHABLE:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, {number}))


def forbid_core_dump() -> None:
    """One of ours would overwrite the command's."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def end_as(exit_code: int) -> NoReturn:
    """A negative code is the signal that ended the command."""
    if exit_code < 0:
        forbid_core_dump()
        raise_by_default(-exit_code)
    # Not `sys.exit`: that gives 120 if stderr still holds words of ours that could not be written.
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


def say_if_possible(message: str) -> None:
    """A stderr that cannot be written must not keep the command from running, or hide how it ended."""
    with contextlib.suppress(OSError):
        terminal.say(message)
