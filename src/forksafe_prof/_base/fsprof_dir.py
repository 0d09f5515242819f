"""FSPROF_DIR: where the daemon's socket and the spools live, and whether it can be trusted."""

from __future__ import annotations

import os
import stat

# Bound at import, so that our threads do not call a mock that the program's tests install later.
from os import getegid, geteuid, lstat
from os import stat as follow

from forksafe_prof._base.errors import FsprofError, describe

_MAX_SOCKET_PATH_BYTES = 107
_ADVICE = "set FSPROF_DIR to a folder of your own, for both the job and fsprof"


class DirectoryError(FsprofError):
    pass


def locate() -> str:
    # Not TMPDIR or XDG_RUNTIME_DIR: they differ between a batch job and a login shell.
    return os.path.abspath(os.environ.get("FSPROF_DIR") or f"/tmp/fsprof-{geteuid()}")


def inspect(directory: str) -> os.stat_result | None:
    """The folder's status, or None if it does not exist yet.

    Raises if another user could write there, since whoever can do that can start captures in our workers.
    """
    try:
        status = lstat(directory)
        if stat.S_ISLNK(status.st_mode) and status.st_uid in (0, geteuid()):
            status = follow(directory)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise DirectoryError(f"FSPROF_DIR {directory} cannot be used: {describe(error)}; {_ADVICE}") from None
    if status.st_uid != geteuid():
        raise DirectoryError(
            f"FSPROF_DIR {directory} belongs to uid {status.st_uid}, not {geteuid()}; {_ADVICE}"
        )
    if not stat.S_ISDIR(status.st_mode):
        raise DirectoryError(f"FSPROF_DIR {directory} is not a folder; {_ADVICE}")
    if status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid != getegid()):
        raise DirectoryError(
            f"FSPROF_DIR {directory} can be written by other users; chmod it to 700, or {_ADVICE}"
        )
    return status


def check_writable(directory: str) -> None:
    status = inspect(directory)
    if status and not (status.st_mode & stat.S_IWUSR and os.access(directory, os.W_OK | os.X_OK)):
        raise DirectoryError(f"FSPROF_DIR {directory} is read-only; {_ADVICE}")


def prepare(directory: str) -> None:
    """Creates the folder, for the daemon or a capture's owner. Merely arming a worker creates nothing."""
    try:
        if inspect(directory) is None:
            os.makedirs(directory, 0o700, exist_ok=True)
    except OSError as error:
        raise DirectoryError(
            f"FSPROF_DIR {directory} cannot be created: {describe(error)}; {_ADVICE}"
        ) from None
    check_writable(directory)


def socket_path(directory: str) -> str:
    path = f"{directory}/daemon.sock"
    excess = len(os.fsencode(path)) - _MAX_SOCKET_PATH_BYTES
    if excess > 0:
        raise DirectoryError(
            f"FSPROF_DIR {directory} is too long for a socket, by {excess} bytes; choose a shorter one"
        )
    return path
