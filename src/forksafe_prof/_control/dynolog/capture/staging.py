"""A private folder for files on their way to the place that was asked for."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

from forksafe_prof._base import fsprof_dir
from forksafe_prof._base.errors import FsprofError
from forksafe_prof._control.dynolog.protocol.paths import trace_folder

# An empty file that marks a folder into which Kineto may still write. The folder is then kept, or Kineto
# would print an error to the job's stderr.
AWAITED = "awaited"


@contextlib.contextmanager
def staging(directory: str) -> Iterator[str]:
    """Yields a new folder under `trace_folder`, which is the only place where newer Kineto writes.

    It is removed at the end, unless it still holds a trace or Kineto may yet write one.
    """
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
    # Only we can write there, so nobody can put a link where a late client will write.
    fsprof_dir.prepare(parent)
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
    """Whether Kineto can be given this path.

    Its config text has no quoting, and it puts its pid before the first '.json' anywhere in a path.
    """
    return path.isprintable() and not any(part in path for part in ("=", "#", ".json", ".."))
