"""A private folder for files on their way to the place that was asked for."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

from forksafe_prof._base import fsprof_dir
from forksafe_prof._base.errors import FsprofError
from forksafe_prof._control.dynolog.protocol.paths import trace_folder

AWAITED = "awaited"  # an empty file: Kineto may still write here, and would complain in the job's stderr


@contextlib.contextmanager
def staging(directory: str) -> Iterator[str]:
    """Newer Kineto writes only under `trace_folder`. Traces that are still there at the end are kept."""
    root = trace_folder()
    parent = (
        directory
        if directory.startswith(f"{root}/") and _is_plain(directory)
        else f"{root}/fsprof-{os.geteuid()}"
    )
    if not _is_plain(parent):
        raise FsprofError(
            f"Kineto cannot write to {parent!r}; set KINETO_ONDEMAND_TRACE_DIR to another folder"
        )
    fsprof_dir.prepare(parent)  # ours alone, so nobody can put a link where a late client will write
    folder = tempfile.mkdtemp(prefix="staging-", dir=parent)
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            _tidy(folder)


def _tidy(folder: str) -> None:
    if AWAITED not in (names := os.listdir(folder)):
        for path in (f"{folder}/{name}" for name in names):
            if path.endswith(".tmp"):
                os.unlink(path)
            elif os.path.isdir(path):
                os.rmdir(path)
        os.rmdir(folder)


def _is_plain(path: str) -> bool:
    """Config text has no quoting, and Kineto puts its pid before the first '.json' anywhere in the path."""
    return path.isprintable() and not any(part in path for part in ("=", "#", ".json", ".."))
