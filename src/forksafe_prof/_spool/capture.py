"""Reads a capture's control file. Workers use it, and so does the *owner*: the process that began it."""

from __future__ import annotations

import errno
import os

from forksafe_prof._base import procfs
from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.fields import Fields, unpack_fields
from forksafe_prof._native import core
from forksafe_prof._spool import layout
from forksafe_prof._spool.segments import segments_by_worker
from forksafe_prof._spool.selection import Selection

# Beside the socket, so that one stat of FSPROF_DIR tells an idle worker whether there is anything new.
ANNOUNCEMENT = ".capture"


def spool_path(directory: str, capture_id: str) -> str:
    return f"{directory}/spools/{capture_id}"


def announcement_path(spool: str) -> str:
    spools, capture_id = os.path.split(spool)
    return f"{os.path.dirname(spools)}/{capture_id}{ANNOUNCEMENT}"


def announced(directory: str) -> list[str]:
    return sorted(
        n.removesuffix(ANNOUNCEMENT) for n in core.list_directory(directory) if n.endswith(ANNOUNCEMENT)
    )


class Loss:
    """A worker that took no part, or dropped events. Pid 0 stands for all who found no free slot."""

    def __init__(self, pid: int, ppid: int, birth_ns: int, dropped: int, cause: int) -> None:
        self.worker = layout.worker_id(pid, birth_ns)
        self.pid, self.ppid, self.dropped, self.cause = pid, ppid, dropped, cause


class StepPlan:
    """Which steps to record: `count` of them from number `first`.

    A process that is past `first` begins at the next multiple of `multiple`. Ranks that hear of a capture
    at slightly different moments then mostly still agree.
    """

    def __init__(self, count: int, first: int = 0, multiple: int = 1) -> None:
        self.count, self.first, self.multiple = count, first, max(multiple, 1)

    def begins_at(self, number: int) -> bool:
        return number == self.first or (number > self.first and number % self.multiple == 0)

    def as_fields(self) -> Fields:
        return {
            "steps": str(self.count),
            "steps.first": str(self.first),
            "steps.multiple": str(self.multiple),
        }

    @classmethod
    def from_fields(cls, fields: Fields) -> StepPlan:
        return cls(*(int(fields.get(name, 0)) for name in ("steps", "steps.first", "steps.multiple")))


class Capture:
    def __init__(self, path: str, control: core.Control | None = None) -> None:
        self.path = path
        self.id = os.path.basename(path)
        try:
            control = control or core.Control(f"{path}/control")
        except OSError as error:
            if error.errno != errno.EPROTO:
                raise
            raise FormatError(_why_unreadable(path)) from None
        self.use_control(control)

    def use_control(self, control: core.Control) -> None:
        """The owner calls it again when it has made a new control file in place of a deleted one."""
        self.control = control
        data = control.read()
        header = layout.CONTROL.unpack_from(data)
        self.start_ns: int = header[3]
        self.wall_ns: int = header[5]
        self.max_bytes: int = header[6]
        self._slot_count: int = header[9]
        self.fields = unpack_fields(data[self._slot_offset(self._slot_count) :])
        try:
            self.selection = Selection.from_fields(self.fields)
            self.owner = int(self.fields["owner"])
            self._owner_seen_ns = int(self.fields.get("owner_seen_ns", self.start_ns))
            self.namespace = int(self.fields["namespace"])
            # When it last began again because its files had been deleted, or 0.
            self.renewed_ns = int(self.fields.get("renewed_ns", 0))
            self.step_plan = StepPlan.from_fields(self.fields)
            self.steps = self.step_plan.count  # how many to record, in place of a duration
        except (KeyError, ValueError) as error:
            raise FormatError(f"{self.path}/control is damaged: {error}") from None
        self.options = {
            k.removeprefix("option."): v for k, v in self.fields.items() if k.startswith("option.")
        }
        # Whether `gpu = "auto"` means true. Unlike an option, this yields to a worker's own `gpu = false`.
        self.asks_for_gpu = bool(self.selection.run) or self.fields.get("asks_for_gpu") == "1"
        self.is_this_boot = self.fields.get("boot", "") in ("", procfs.boot_id() or self.fields.get("boot"))

    def has_ended(self) -> bool:
        return not self.is_this_boot or core.now_ns() >= self.control.end_ns()

    def is_orphaned(self, own_namespace: int) -> bool:
        """True if its owner has gone.

        That cannot be checked from another pid namespace. There, only its deadline ends it.
        """
        if not self.is_this_boot:
            return True
        return own_namespace == self.namespace and not procfs.is_alive(self.owner, self._owner_seen_ns)

    def has_participants(self) -> bool:
        """True also if the spool has been deleted: the export then says so."""
        try:
            return bool(self.losses()[0] or segments_by_worker(self.path))
        except FileNotFoundError:
            return True

    def stop_reason(self) -> int:
        return self.control.stop_reason()

    def used_bytes(self) -> int:
        return int(layout.CONTROL.unpack_from(self.control.read())[7])

    def budget_bytes(self) -> int:
        """What the spool may hold: `max_bytes`, or less if its disk cannot spare that much."""
        return min(self.max_bytes, self.used_bytes() + self.control.disk_room(os.fsencode(self.path)))

    def shortages(self) -> int:
        """What a lack of room has cost in this generation: bits of `layout.SHORTAGE_*`."""
        return int(layout.CONTROL_END.unpack_from(self.control.read())[1])

    def segments_made(self) -> int:
        """In its present generation. Version 1 did not count them, and gives 0."""
        return int(layout.CONTROL.unpack_from(self.control.read())[12])

    def segments_removed(self) -> int:
        """How many of those thinning has removed. Read it after a listing, and `segments_made` before."""
        return int(layout.CONTROL_END.unpack_from(self.control.read())[0])

    def losses(self) -> tuple[list[Loss], int, int]:
        """The losses that have a slot, how many workers found no free slot, and the events those dropped."""
        data = self.control.read()
        claimed: int = layout.CONTROL.unpack_from(data)[8]
        count = min(claimed, self._slot_count)
        shared, *named = (
            Loss(*layout.LOSS_SLOT.unpack_from(data, self._slot_offset(i))) for i in range(-1, count)
        )
        by_worker: dict[str, Loss] = {}
        for loss in named:  # each of a worker's writers has a slot of its own
            if loss.pid and (first := by_worker.setdefault(loss.worker, loss)) is not loss:
                first.dropped += loss.dropped
        return list(by_worker.values()), claimed - count, shared.dropped

    @staticmethod
    def _slot_offset(index: int) -> int:
        return layout.CONTROL.size + (index + 1) * layout.LOSS_SLOT.size


def _why_unreadable(path: str) -> str:
    start = core.read_file(f"{path}/control", 12)
    version = int.from_bytes(start[8:], "little")
    if start[:8] == layout.CONTROL_MAGIC and version > layout.VERSION:
        return f"{path} has spool format {version}, which needs a newer forksafe-prof"
    return f"{path}/control is cut short, or is not a capture's control file"
