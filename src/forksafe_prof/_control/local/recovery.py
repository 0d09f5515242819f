"""Where `fsprof recover` writes a trace when it is not told."""

import glob
import os

from forksafe_prof._base import fsprof_dir
from forksafe_prof._base.errors import FsprofError, UsageError, describe
from forksafe_prof._base.output import check_output, default_output, has_content, split_ending
from forksafe_prof._formats.reading import open_trace
from forksafe_prof._spool.capture import Capture, spool_path


def home_of(capture: Capture) -> str | None:
    """The FSPROF_DIR that the spool is in, if that is this user's and the spool was made on this host."""
    path = os.path.realpath(capture.path)
    directory = os.path.dirname(os.path.dirname(path))
    # A container has a name of its own, but shares its host's boot id.
    is_this_host = capture.fields.get("host") == os.uname().nodename or (
        capture.is_this_boot and bool(capture.fields.get("boot"))
    )
    try:
        is_ours = path == spool_path(directory, os.path.basename(path)) and fsprof_dir.inspect(directory)
    except fsprof_dir.DirectoryError:
        return None
    return directory if is_ours and is_this_host else None


def default_destination(capture: Capture, per_process: bool) -> tuple[str, list[str]]:
    """The capture's own output if that is safe. Otherwise a new name, with a note that says why."""
    # A copied spool names a path on another machine, or one that another user chose.
    if not (path := capture.fields.get("output", "")) or not home_of(capture):
        return check_output(default_output()), []
    try:
        for file in _files_for_processes(path) if per_process else []:
            _check_is_older(check_output(file), capture)
        _check_is_older(check_output(path), capture)
    except (FsprofError, OSError) as error:
        return check_output(default_output()), [f"{describe(error)}, so the trace has a new name"]
    return path, []


def _files_for_processes(path: str) -> list[str]:
    stem, ending = split_ending(path)
    stems = stem, f"{stem}_others/{os.path.basename(stem)}"
    return [file for each in stems for file in glob.glob(f"{glob.escape(each)}_[0-9]*{ending}")]


def _check_is_older(path: str, capture: Capture) -> None:
    """The capture was to replace what was there when it began, and nothing that came later."""
    # Unlike the time of modification, this one also changes when an old file is moved or copied there.
    if not has_content(path) or os.stat(path).st_ctime_ns < capture.wall_ns:
        return
    with open_trace(path) as trace:
        # It is the capture's own if the export was killed after it had written this file.
        if trace.top.get("trace_id") != capture.id:
            raise UsageError(f"another trace has been written to {path} since this capture began")
