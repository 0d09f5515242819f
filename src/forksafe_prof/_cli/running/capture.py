"""Arms the command, and owns its capture from start to end."""

import contextlib
import functools
import os
import shlex
from typing import NoReturn

from forksafe_prof._base import fsprof_dir, procfs
from forksafe_prof._base.errors import describe
from forksafe_prof._base.settings import OPTIONS
from forksafe_prof._cli.running.command import CannotRunError, Command, end_as, say_if_possible
from forksafe_prof._cli.running.exporter import measure_and_export
from forksafe_prof._cli.running.front import Front, block_signals
from forksafe_prof._native import core
from forksafe_prof._spool import owner
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.selection import Selection
from forksafe_prof._worker.identity import given_job, made_up_job


def arming_environment(argv: tuple[str, ...], flight: str | None) -> dict[str, str]:
    environment = os.environ | {"FSPROF": "1", "FSPROF_DIR": fsprof_dir.locate()}
    if not given_job():
        scripts = [word for word in argv if word.endswith(".py")]
        environment["FSPROF_JOB"] = made_up_job(os.path.basename((scripts or argv)[0]))
    if flight is not None:
        environment[OPTIONS["flight"].variable] = flight
    return environment


def capture_command(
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
            capture = owner.begin(
                directory, selection, settings, path, capture_id=capture_id, per_process=per_process
            )
            on_error.callback(owner.remove, capture.path)
            export = functools.partial(measure_and_export, directory, capture, path, per_process, as_json)
            front = Front(wanted, environment | {"FSPROF_RUN": capture_id}, export)
            on_error.pop_all()
    except Exception as error:
        say_if_possible(f"the command runs untraced: {describe(error)}")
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
    say_if_possible(f"our process that measures the job and writes the trace {failure}. {advice}")
