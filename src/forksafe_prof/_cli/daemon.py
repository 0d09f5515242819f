"""fsprof daemon"""

import contextlib
import os
import signal
import sys
import time

import click

from forksafe_prof import _home, _procfs
from forksafe_prof._cli import options
from forksafe_prof._cli.terminal import say
from forksafe_prof._daemon.remote import EXIT_ALREADY_RUNNING, listening_pid
from forksafe_prof._daemon.server import AlreadyRunning, serve
from forksafe_prof._errors import FsprofError
from forksafe_prof._native import core
from forksafe_prof._units import SECOND_NS

_STOP_DEADLINE_NS = 5 * SECOND_NS


@click.command("daemon")
@click.option("--stop", is_flag=True, help="End the running daemon.")
@click.option(
    "--idle-exit",
    metavar="DURATION",
    callback=options.duration_ns,
    help="Leave when no command has used the daemon for this long.",
)
def command(stop: bool, idle_exit: int | None) -> None:
    """Run the daemon in the foreground. `trace` and `ps` start one by themselves."""
    home = _home.locate()
    if stop:
        return _stop(home)
    try:
        why = serve(home, idle_exit, lambda: say(f"daemon {os.getpid()} is listening in {home}"))
    except AlreadyRunning as error:
        say(f"{error}; `fsprof daemon --stop` ends it")
        sys.exit(EXIT_ALREADY_RUNNING)
    return say(f"daemon {os.getpid()} stopped, because {why}")


def _stop(home: str) -> None:
    """By signal, so that it also ends a daemon that is suspended or of another version."""
    pid = listening_pid(home) if _home.inspect(home) else None
    if pid is None:
        return say(f"no daemon is running in {home}")
    if pid == 0:
        raise FsprofError(f"the daemon in {home} runs outside this container; stop it from there")
    asked_ns = core.now_ns()
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGCONT)
    while _procfs.is_alive(pid, asked_ns):
        if core.now_ns() - asked_ns > _STOP_DEADLINE_NS:
            raise FsprofError(f"daemon {pid} did not stop; end it with `kill -9 {pid}`")
        time.sleep(0.01)
    return say(f"stopped daemon {pid}")
