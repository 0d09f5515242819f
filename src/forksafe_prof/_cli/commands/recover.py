"""fsprof recover"""

import os
import sys

import click

from forksafe_prof._base import fsprof_dir, procfs
from forksafe_prof._base.errors import FsprofError, UsageError, describe
from forksafe_prof._base.output import check_output, default_output
from forksafe_prof._cli import options, terminal
from forksafe_prof._cli.summary import CaptureSummary
from forksafe_prof._spool import owner
from forksafe_prof._spool.capture import Capture, spool_path
from forksafe_prof._spool.observed import Observed


@click.command("recover")
@click.argument("spool", required=False, type=options.FILE)
@options.output_options
@options.json_option
def command(spool: str | None, output: str | None, per_process: bool, as_json: bool) -> None:
    """Write the trace of a capture that was killed or could not be saved.

    SPOOL is a spool's folder or id. By default it is the newest one left behind in FSPROF_DIR.
    """
    path = check_output(default_output() if output is None else output)
    directory = fsprof_dir.locate()
    left_behind = [] if spool else owner.left_behind(directory)
    if not spool and not left_behind:
        raise FsprofError(f"nothing to recover: no capture was left behind in FSPROF_DIR {directory}")
    capture = _open(directory, spool) if spool else left_behind.pop()
    if not capture.has_ended() and not capture.is_orphaned(procfs.pid_namespace()) and _is_visible(capture):
        raise FsprofError(f"capture {capture.id} is still running, in process {capture.owner}")
    owner.end_left_behind(capture)
    summary = CaptureSummary()
    summary.show(summary.export(capture, Observed.load(capture.path), path, per_process), as_json, sys.stdout)
    if left_behind:
        terminal.say(f"{len(left_behind)} older spools remain; run `fsprof recover` again for the next")


def _is_visible(capture: Capture) -> bool:
    """Whether we can tell if its owner still runs. In another container we cannot, and trust the user."""
    return capture.namespace == procfs.pid_namespace()


def _open(directory: str, spool: str) -> Capture:
    path = os.path.abspath(spool) if os.path.exists(spool) else spool_path(directory, spool)
    try:
        return Capture(path)
    except OSError as error:
        raise UsageError(
            f"{spool!r} is not a spool: cannot open {path}/control ({describe(error)})"
        ) from None
