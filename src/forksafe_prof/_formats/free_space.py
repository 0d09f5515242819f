"""Keeps an export from taking the last space of a disk, which a running job may need."""

import errno
import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from forksafe_prof._base.units import format_size

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_LEAST_MARGIN, _MOST_MARGIN = 8_000_000, 1_000_000_000
_MOST_UNCHECKED = 8_000_000
_SHARERS = 16  # the job, and the exports of other ranks, write to the disk between our checks


class Margin:
    """The space that one export leaves free, for as long as `job_is_running` says so.

    That is a tenth of the file system, at most 1 GB. On a disk that is already fuller than that, a small
    trace should still be written, so it is at most half of what was free at first. It is never under 8 MB.
    """

    def __init__(self, job_is_running: Callable[[], bool] = lambda: False) -> None:
        self._job_is_running = job_is_running
        self._margin = 0
        self._unchecked = 0  # bytes that may be written before the next look at the disk

    def _claim(self, fd: int, size: int) -> None:
        self._unchecked -= size
        if self._unchecked >= 0:
            return
        self._unchecked = _MOST_UNCHECKED
        try:
            disk = os.fstatvfs(fd)
        except OSError:
            return
        if not disk.f_blocks:  # it does not tell its size, as some FUSE file systems do not
            return
        whole, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        self._margin = self._margin or max(min(whole // 10, _MOST_MARGIN, free // 2), _LEAST_MARGIN)
        if (spare := free - size - self._margin) >= 0:
            self._unchecked = min(spare // _SHARERS, _MOST_UNCHECKED)
        elif self._job_is_running():
            self._unchecked = 0
            raise OSError(
                errno.ENOSPC,
                f"its disk is nearly full, and the last {format_size(self._margin)} are left for the job",
            )

    def create(self, path: str, folder: int | None = None) -> io.BufferedRandom:
        """A new file. A write that would reach into the margin fails, as on a full disk."""
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
        return io.BufferedRandom(_ClaimingFile(fd, self._claim))


class _ClaimingFile(io.FileIO):
    def __init__(self, fd: int, claim: Callable[[int, int], None]) -> None:
        super().__init__(fd, "r+")
        self._claim = claim

    def write(self, data: "ReadableBuffer", /) -> int:
        self._claim(self.fileno(), memoryview(data).nbytes)
        return super().write(data)
