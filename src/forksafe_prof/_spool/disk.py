"""Keeps what we write from filling a disk. _native/record/disk.c sets the margin."""

from __future__ import annotations

import os

from forksafe_prof._base import procfs
from forksafe_prof._base.units import format_size
from forksafe_prof._native import core
from forksafe_prof._spool import layout

NEARLY_FULL = "the disk of FSPROF_DIR is nearly full, and its last space is left for other programs"
_LEAST_SPOOL_BYTES = 100_000  # a control file, and a few workers' first segments


def why_no_room(directory: str) -> str:
    """Empty if a spool can begin there."""
    free_bytes, margin_bytes, has_inodes = core.disk_space(directory)
    if free_bytes < margin_bytes + _LEAST_SPOOL_BYTES:
        free, margin = format_size(free_bytes), format_size(margin_bytes)
        return f"its disk has {free} free, and the last {margin} are left for other programs"
    return "" if has_inodes else "its disk has few free inodes, and they are left for other programs"


def kept_from_exports(folder: str) -> int:
    """The free bytes that an export or a snapshot leaves on that disk.

    They may use a quarter of the margin. Otherwise a recording that had reached the margin could not be had.
    """
    return core.disk_space(folder)[1] * 3 // 4


def ring_place(namespace: int, boot: str) -> int:
    """Stands for a pid namespace in one boot. The pid of a ring's worker means nothing outside it."""
    return (namespace ^ int(boot[:8] or "0", 16)) & 0xFFFFFFFF


def sweep_rings(directory: str) -> bool:
    """Frees the unused blocks of ended workers' rings, and removes those that have expired.

    It stops after a few milliseconds. Returns whether it had finished.
    """
    folder = os.fsencode(f"{directory}/{layout.RING_POOL}")
    return core.sweep_rings(folder, ring_place(procfs.pid_namespace(), procfs.boot_id()))
