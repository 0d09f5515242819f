"""fsprof recover"""

import contextlib
import os
import sys
from functools import partial

import click

from forksafe_prof._base import fsprof_dir, procfs
from forksafe_prof._base.errors import FsprofError, UsageError, describe
from forksafe_prof._base.output import check_output
from forksafe_prof._cli import options, terminal
from forksafe_prof._cli.summary import CaptureSummary
from forksafe_prof._control.local.recovery import default_destination, home_of
from forksafe_prof._formats import temporaries
from forksafe_prof._spool import owner
from forksafe_prof._spool.capture import Capture, spool_path
from forksafe_prof._spool.observed import Observed
from forksafe_prof._thinning import rounds


@click.command("recover")
@click.argument("spool", required=False, type=options.FILE)
@partial(options.output_options, default="the capture's own")
@options.json_option
def command(spool: str | None, output: str | None, per_process: bool, as_json: bool) -> None:
    """Write the trace of a capture that was killed or could not be saved.

    SPOOL is a spool's folder or id. By default it is the newest one left behind in FSPROF_DIR. With no
    -o, the trace goes where the capture was to write it, unless a newer file is there.
    """
    path, notes = "" if output is None else check_output(output), list[str]()
    directory = fsprof_dir.locate()
    temporaries.remove_left_behind(directory)
    left_behind = [] if spool else owner.left_behind(directory)
    if not spool and not left_behind:
        raise FsprofError(f"nothing to recover: no capture was left behind in FSPROF_DIR {directory}")
    capture = _open(directory, spool) if spool else left_behind.pop()
    if not capture.has_ended() and not capture.is_orphaned(procfs.pid_namespace()) and _is_visible(capture):
        raise FsprofError(f"capture {capture.id} is still running, in process {capture.owner}")
    if home := home_of(capture):  # it need not be our FSPROF_DIR
        temporaries.remove_left_behind(home)
    if not path:
        per_process = per_process or capture.fields.get("per_process") == "1"
        path, notes = default_destination(capture, per_process)
    temporaries.prepare()
    owner.end_left_behind(capture)
    summary = CaptureSummary()
    with rounds.locked(capture):  # a round can outlive its owner, and an owner that we cannot see may live
        with contextlib.suppress(OSError):  # a spool that cannot be changed is still worth having
            rounds.finish_folding(capture)
        result = summary.export(capture, Observed.load(capture.path), path, per_process)
    result.notes += notes
    summary.show(result, as_json, sys.stdout)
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
