"""fsprof run"""

import contextlib
import functools
import os
import shlex
import sys
from typing import NoReturn

import click

from forksafe_prof._base import fsprof_dir, procfs
from forksafe_prof._base.errors import describe
from forksafe_prof._base.output import check_output, default_output
from forksafe_prof._base.settings import OPTIONS, Settings, is_switched_off
from forksafe_prof._cli import options, terminal
from forksafe_prof._cli.running.command import CannotRunError, Command, end_as
from forksafe_prof._cli.running.exporter import measure_and_export
from forksafe_prof._cli.running.front import Front, block_signals
from forksafe_prof._native import core
from forksafe_prof._spool import owner
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.selection import Selection
from forksafe_prof._worker.identity import given_job, made_up_job


@click.command("run", context_settings={"allow_interspersed_args": False})
@options.output_options
@options.capture_options
@click.option("--idle", is_flag=True, help="Only arm the command, for a later `fsprof trace`.")
@options.setting_option("flight")
@options.json_option
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    argv: tuple[str, ...],
    output: str | None,
    per_process: bool,
    idle: bool,
    flight: str | None,
    as_json: bool,
    **given: object,
) -> None:
    """Capture a command and all its Python descendants, with no daemon.

    Passes on stdio, signals and the exit status, and writes its own words to stderr only.
    """
    asks_for_capture = per_process or any(value is not None for value in (output, *given.values()))
    keeps_past = flight is not None and Settings().updated({"flight": flight}).flight_ns > 0
    if idle and asks_for_capture:
        raise click.UsageError("--idle records nothing, so it takes no output or capture options")
    # It is None if our caller closed it, and `print` would then write to the command's stdout.
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    wanted = Command(argv)
    try:
        if is_switched_off():
            _say("FSPROF=0 turns everything off, so the command runs with no capture")
            wanted.become(os.environ)
        environment = _arming_environment(argv, flight)
        if idle or (keeps_past and not asks_for_capture):
            wanted.become(environment)
        path = check_output(default_output() if output is None else output)
        _capture(wanted, environment, options.with_defaults(given), path, per_process, as_json)
    except CannotRunError as error:
        _say(str(error))
        sys.exit(error.exit_code)


def _arming_environment(argv: tuple[str, ...], flight: str | None) -> dict[str, str]:
    environment = os.environ | {"FSPROF": "1", "FSPROF_DIR": fsprof_dir.locate()}
    if not given_job():
        scripts = [word for word in argv if word.endswith(".py")]
        environment["FSPROF_JOB"] = made_up_job(os.path.basename((scripts or argv)[0]))
    if flight is not None:
        environment[OPTIONS["flight"].variable] = flight
    return environment


def _capture(
    wanted: Command,
    environment: dict[str, str],
    settings: dict[str, object],
    path: str,
    per_process: bool,
    as_json: bool,
) -> NoReturn:
    directory, capture_id = environment["FSPROF_DIR"], owner.new_capture_id()
    selection = Selection(((os.getpid(), core.now_ns()),), run=capture_id, namespace=procfs.pid_namespace())
    block_signals()
    try:
        with contextlib.ExitStack() as on_error:
            # The front is the owner, so workers go on recording if the exporter dies.
            capture = owner.begin(directory, selection, settings, path, capture_id=capture_id)
            on_error.callback(owner.remove, capture.path)
            export = functools.partial(measure_and_export, directory, capture, path, per_process, as_json)
            front = Front(wanted, environment | {"FSPROF_RUN": capture_id}, export)
            on_error.pop_all()
    except Exception as error:
        _say(f"the command runs untraced: {describe(error)}")
        wanted.become(os.environ)
    try:
        exit_code = front.run()
    except CannotRunError:
        owner.remove(capture.path)
        raise
    if failure := front.finish_export():
        _leave_for_recovery(capture, path, failure)
    end_as(exit_code)


def _leave_for_recovery(capture: Capture, path: str, failure: str) -> None:
    advice = f"The trace, if it was written, is {path}"
    if os.path.exists(capture.path):
        owner.end(capture)
        owner.abandon(capture)
        advice = f"The recording is kept; get it with: fsprof recover {shlex.quote(capture.path)}"
    _say(f"our process that measures the job and writes the trace {failure}. {advice}")


def _say(message: str) -> None:
    """A stderr that cannot be written must not keep the command from running, or hide how it ended."""
    with contextlib.suppress(OSError):
        terminal.say(message)
