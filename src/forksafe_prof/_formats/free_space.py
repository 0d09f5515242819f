"""Keeps an export from taking the last space of a disk, which a running job may need."""

import errno
import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from forksafe_prof._base.units import format_size
from forksafe_prof._native import core
from forksafe_prof._spool import disk

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_MOST_UNCHECKED = 8_000_000
_SHARERS = 16  # the job, and the exports of other ranks, write to the disk between our checks


class Margin:
    """The space that one export leaves free, for as long as `job_is_running` says so."""

    def __init__(self, job_is_running: Callable[[], bool] = lambda: False) -> None:
        self._job_is_running = job_is_running
        self._margin: int | None = None  # set by the first file, since it depends on what was free then
        self._unchecked = 0  # bytes that may be written before the next look at the disk

    def _claim(self, folder: str, size: int) -> None:
        self._unchecked -= size
        if self._unchecked >= 0:
            return
        self._unchecked = _MOST_UNCHECKED
        if self._margin is None:
            self._margin = disk.kept_from_exports(folder)
        if (spare := core.disk_space(folder)[0] - size - self._margin) >= 0:
            self._unchecked = min(spare // _SHARERS, _MOST_UNCHECKED)
        elif self._job_is_running():
            self._unchecked = 0
            raise OSError(
                errno.ENOSPC,
                f"its disk is nearly full, and the last {format_size(self._margin)} are left for the job",
            )

    def create(self, path: str, open_folder: int | None = None) -> io.BufferedRandom:
        """A new file. A write that would reach into the margin fails, as on a full disk."""
        folder, name = os.path.split(path)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        fd = os.open(path if open_folder is None else name, flags, 0o666, dir_fd=open_folder)
        return io.BufferedRandom(_ClaimingFile(fd, lambda size: self._claim(folder or ".", size)))


class _ClaimingFile(io.FileIO):
    def __init__(self, fd: int, claim: Callable[[int], None]) -> None:
        super().__init__(fd, "r+")
        self._claim = claim

    def write(self, data: "ReadableBuffer", /) -> int:
        self._claim(memoryview(data).nbytes)
        return super().write(data)
