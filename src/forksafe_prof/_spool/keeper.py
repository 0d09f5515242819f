"""Keeps a capture going when somebody, such as a cleaner of /tmp, deletes its files.

Workers go on writing to mappings of the deleted files, and their later segments rely on the earlier ones. So
the owner starts a new *generation*: it makes the folder and a new control file, ends the old one, and
announces the capture again. Workers leave and join as for any two captures. The export uses what is left of
earlier generations.

Only the owner does this, and only until the window ends, so a spool that it has removed stays removed.
"""

from __future__ import annotations

import os

# Imported by name, so that the config thread never calls a mock that the program's tests put in its place.
from os import fsencode, mkdir, rename, stat, unlink

from forksafe_prof._base import fsprof_dir
from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.fields import pack_fields
from forksafe_prof._base.units import MS_NS, format_duration
from forksafe_prof._native import core
from forksafe_prof._spool import disk, layout
from forksafe_prof._spool.capture import announcement_path
from forksafe_prof._spool.segments import segments_by_worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from forksafe_prof._spool.capture import Capture

# `rm -r` fails if a file appears in a folder that it has emptied, so it gets this long to finish.
_SETTLE_NS = 50 * MS_NS


class SpoolKeeper:
    def __init__(self, capture: Capture, warn: Callable[[str], None] = lambda message: None) -> None:
        self.capture = capture
        self.directory = os.path.dirname(os.path.dirname(capture.path))
        self._warn = warn
        self._noticed_ns = 0  # when the present damage was first seen
        self._has_warned_of_failure = False

    def check(self, workers: Iterable[str] = ()) -> bool:
        """Repairs the spool if need be. Returns whether it is whole.

        `workers` are those known to have recorded, so that the trace can name any of whom nothing is left.
        """
        capture, now_ns = self.capture, core.now_ns()
        damage = capture.control.check(fsencode(self.directory), fsencode(capture.id))
        if damage:
            self._noticed_ns = self._noticed_ns or now_ns
            if now_ns - self._noticed_ns < _SETTLE_NS or not self._repair(damage, workers):
                return False
        self._noticed_ns, self._has_warned_of_failure = 0, False
        return True

    def _repair(self, damage: int, workers: Iterable[str]) -> bool:
        capture = self.capture
        if capture.has_ended():
            return False
        when = format_duration(max(self._noticed_ns - capture.start_ns, 0))
        news = f"files in FSPROF_DIR {self.directory} were deleted, {when} into the capture"
        try:
            fsprof_dir.prepare(self.directory)  # it refuses a folder that others could write to
            if damage == layout.DAMAGE_TO_SPOOL:
                self._begin_generation(workers)
                self._tell(f"{news}. Recording goes on, but what was in them is lost")
            # A new file even if the old one is there, since workers watch the folder for changes.
            _create_anew(announcement_path(capture.path), b"")
        except (OSError, FsprofError) as error:
            if not self._has_warned_of_failure:
                self._has_warned_of_failure = True
                self._tell(f"{news}. Nothing is recorded until they can be made again: {describe(error)}")
            return False
        capture.control.check(fsencode(self.directory), fsencode(capture.id))
        return True

    def _begin_generation(self, workers: Iterable[str]) -> None:
        capture, old = self.capture, self.capture.control
        if shortage := disk.why_no_room(self.directory):
            raise FsprofError(shortage)
        for folder in (os.path.dirname(capture.path), capture.path):
            try:
                mkdir(folder, 0o700)
            except FileExistsError:
                continue
        left = segments_by_worker(capture.path)
        left_bytes = sum(stat(segment).st_size for segments in left.values() for segment in segments)
        path = f"{capture.path}/control"
        _create_anew(f"{path}.tmp", self._next_control(left_bytes))
        new = core.Control(f"{path}.tmp")
        named = left.keys() | {loss.worker for loss in capture.losses()[0]}
        for pid, birth_ns in map(layout.split_worker_id, set(workers) - named):
            new.report(pid, 0, birth_ns, layout.CAUSE_DELETED)
        rename(f"{path}.tmp", path)
        capture.use_control(new)
        old.stop(layout.STOP_RENEWED)
        if old.stop_reason() != layout.STOP_RENEWED:  # somebody ended the window meanwhile
            new.stop(old.stop_reason(), old.end_ns())

    def _next_control(self, segment_bytes: int) -> bytes:
        """The present control file, with its window and losses, as the next generation begins."""
        data = self.capture.control.read()
        magic, version, _, *times, max_bytes, _, slots_used, slots, _, generation, _ = (
            layout.CONTROL.unpack_from(data)
        )
        text = pack_fields(self.capture.fields | {"renewed_ns": str(core.now_ns())})
        body = data[layout.CONTROL.size :][: (1 + slots) * layout.LOSS_SLOT.size] + text
        sizes = (max_bytes, layout.CONTROL.size + len(body) + segment_bytes, slots_used, slots, len(text))
        return layout.CONTROL.pack(magic, version, layout.STOP_NONE, *times, *sizes, generation + 1, 0) + body

    def _tell(self, message: str) -> None:
        try:
            self._warn(message)
        except OSError:
            pass  # a closed stderr must not end the capture


def _create_anew(path: str, content: bytes) -> None:
    try:
        unlink(path)
    except FileNotFoundError:
        pass
    core.create_file(path, content)
