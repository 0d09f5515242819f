"""fsprof daemon"""

import contextlib
import os
import signal
import sys
import time
from functools import partial

import click

from forksafe_prof._base import fsprof_dir, procfs
from forksafe_prof._base.errors import FsprofError
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._cli import options
from forksafe_prof._cli.terminal import say
from forksafe_prof._control.daemon.remote import EXIT_ALREADY_RUNNING, listening_pid
from forksafe_prof._control.daemon.server import AlreadyRunning, serve
from forksafe_prof._native import core

_STOP_DEADLINE_NS = 5 * SECOND_NS
_DYNOLOG_PORT = 1778


@click.command("daemon")
@click.option("--stop", is_flag=True, help="End the running daemon.")
@click.option(
    "--idle-exit",
    metavar="DURATION",
    callback=options.duration_ns,
    help="Leave when no command has used the daemon for this long.",
)
@click.option("--dynolog", is_flag=True, help="Stand in for Dynolog: serve `dyno`, and PyTorch's Kineto.")
@click.option(
    "--dynolog-port",
    metavar="PORT",
    type=click.IntRange(0, 65535),
    help=f"The port for `dyno`; 0 picks a free one.  [default: {_DYNOLOG_PORT}]",
)
@click.option(
    "--dynolog-address",
    metavar="ADDRESS",
    help="Listen for `dyno` there. Whoever can connect can start captures.  [default: loopback]",
)
@click.option("--dynolog-upstream", is_flag=True, help="Poll a real Dynolog on behalf of each worker.")
@click.option("--dynolog-task", "task", is_flag=True, hidden=True)  # how the daemon starts a capture
def command(
    stop: bool,
    idle_exit: int | None,
    dynolog: bool,
    dynolog_port: int | None,
    dynolog_address: str | None,
    dynolog_upstream: bool,
    task: bool,
) -> None:
    """Run the daemon in the foreground. `trace` and `ps` start one by themselves."""
    directory = fsprof_dir.locate()
    if stop:
        return _stop(directory)
    if task:
        from forksafe_prof._control.dynolog.capture.task_runner import run_from_stdin

        return run_from_stdin(directory, _log)
    if dynolog and dynolog_upstream:
        raise click.UsageError(
            "give --dynolog to replace Dynolog, or --dynolog-upstream to follow it; not both"
        )
    if not dynolog and (dynolog_port, dynolog_address) != (None, None):
        raise click.UsageError("--dynolog-port and --dynolog-address go with --dynolog")
    open_bridge = None
    if dynolog or dynolog_upstream:
        from forksafe_prof._control.dynolog.server.bridge import Bridge, BridgeSettings

        if idle_exit:
            raise click.UsageError("--idle-exit would end a daemon that `dyno` cannot start again")
        port = _DYNOLOG_PORT if dynolog_port is None else dynolog_port
        open_bridge = partial(
            Bridge, directory, BridgeSettings(dynolog_upstream, dynolog_address, port, _log)
        )
    try:
        why = serve(
            directory,
            idle_exit,
            lambda: say(f"daemon {os.getpid()} is listening in {directory}"),
            open_bridge,
        )
    except AlreadyRunning as error:
        say(f"{error}; `fsprof daemon --stop` ends it")
        sys.exit(EXIT_ALREADY_RUNNING)
    return say(f"daemon {os.getpid()} stopped, because {why}")


def _log(message: str) -> None:
    """Ignores a closed stderr, which must not end the daemon or a capture."""
    with contextlib.suppress(OSError):
        say(message)


def _stop(directory: str) -> None:
    """By signal, so that it also ends a daemon that is suspended or of another version."""
    pid = listening_pid(directory) if fsprof_dir.inspect(directory) else None
    if pid is None:
        return say(f"no daemon is running in {directory}")
    if pid == 0:
        raise FsprofError(f"the daemon in {directory} runs outside this container; stop it from there")
    asked_ns = core.now_ns()
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGCONT)
    while procfs.is_alive(pid, asked_ns):
        if core.now_ns() - asked_ns > _STOP_DEADLINE_NS:
            raise FsprofError(f"daemon {pid} did not stop; end it with `kill -9 {pid}`")
        time.sleep(0.01)
    return say(f"stopped daemon {pid}")
