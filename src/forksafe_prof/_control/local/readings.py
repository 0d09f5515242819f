"""Keeps the owner's readings in the spool, and makes them sparser as they age."""

import contextlib
import os
from dataclasses import dataclass, field
from itertools import groupby
from struct import Struct
from typing import NamedTuple

from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._spool import layout
from forksafe_prof._spool.capture import Capture


class Kind(NamedTuple):
    ending: str
    row: Struct  # it begins with the time
    peaks: tuple[int, ...]  # the columns of sizes. The others are totals so far, which any row has right.


RESOURCES = Kind(layout.RESOURCES_ENDING, layout.RESOURCES, (2,))
MEMORY = Kind(layout.MEMORY_ENDING, layout.MEMORY, (1, 3, 4, 5))
LOAD = Kind(layout.LOAD_ENDING, layout.LOAD, ())
_KINDS = RESOURCES, MEMORY, LOAD

_WHOLE_NS, _UNTOUCHED_NS, _PERIOD_NS = 60 * SECOND_NS, 120 * SECOND_NS, 30 * SECOND_NS
_OLD_ROWS, _OLD_ROWS_OF_ALL_WORKERS = 400, 5000  # of each kind
_FEWEST_ROWS, _FEWEST_STRETCHES = 12, 8
_PART_OF_BUDGET = 16


def sparser(data: bytes, kind: Kind, most_rows: int, age_ns: int) -> bytes:
    """The first row, and of each stretch of time its last row and those with its highest sizes.

    The stretches only ever double and have fixed ends, so what was kept once is still right to keep.
    """
    rows, size = list(kind.row.iter_unpack(data)), kind.row.size
    if len(rows) <= _FEWEST_ROWS:
        return data
    # A short life in a long capture gets few rows, or many such workers would add up to too many.
    shift = min(2 * age_ns // most_rows, (rows[-1][0] - rows[0][0]) // _FEWEST_STRETCHES).bit_length()
    while True:
        kept = {0}
        stretches = [row[0] >> shift for row in rows]
        for _, group in groupby(range(len(rows)), stretches.__getitem__):
            latest_first = list(group)[::-1]
            kept.add(latest_first[0])
            kept.update(max(latest_first, key=lambda index: rows[index][column]) for column in kind.peaks)
        if len(kept) <= max(most_rows, _FEWEST_ROWS):
            return b"".join(data[index * size : (index + 1) * size] for index in sorted(kept))
        shift += 1


@dataclass
class _Files:
    """Of one worker."""

    due_ns: int
    sizes: dict[Kind, int] = field(default_factory=dict)
    ended_ns: int = 0


class Readings:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._workers: dict[str, _Files] = {}  # an ended one stays until all its rows are old

    def append(self, worker: str, kind: Kind, rows: bytes) -> None:
        files, control = self._files_of(worker), self._capture.control
        if not control.spend(len(rows)):
            return
        # Thinning deletes the files of the ended workers that it folds. A live one's are missed.
        creation = 0 if files.ended_ns and kind in files.sizes else os.O_CREAT
        written = 0
        try:
            descriptor = os.open(self._path(worker, kind), os.O_WRONLY | os.O_APPEND | creation, 0o666)
            with open(descriptor, "ab", buffering=0) as file:
                if (written := file.write(rows)) < len(rows):  # the disk is full
                    file.truncate(file.tell() - written)  # part of a row would garble all later ones
                    written = 0
                files.sizes[kind] = file.seek(0, os.SEEK_END)
        except FileNotFoundError:
            pass
        finally:
            control.adjust(written - len(rows), 0, 0)

    def note_end(self, worker: str, now_ns: int) -> None:
        files = self._files_of(worker)
        files.ended_ns = now_ns
        files.due_ns = max(now_ns + _WHOLE_NS, self._capture.start_ns + _UNTOUCHED_NS)

    def thin(self, now_ns: int, may_touch_ended: bool, is_last: bool = False) -> None:
        """Ended workers must wait while a round of thinning runs, or a file that it deletes could return."""
        age_ns = now_ns - self._capture.start_ns
        live = max(sum(not files.ended_ns for files in self._workers.values()), 1)
        old_rows = max(min(_OLD_ROWS, _OLD_ROWS_OF_ALL_WORKERS // live), _FEWEST_ROWS)
        allowed = self._capture.budget_bytes() // _PART_OF_BUDGET
        sizes = [size for files in self._workers.values() for size in files.sizes.values()]
        most_bytes = allowed // max(len(sizes), len(_KINDS)) if sum(sizes) > allowed else allowed
        for worker, files in list(self._workers.items()):
            if files.ended_ns and not may_touch_ended:
                continue
            is_due = now_ns >= files.due_ns or (is_last and age_ns >= _UNTOUCHED_NS)
            for kind, size in list(files.sizes.items()):
                if size > max(most_bytes, 3 * _FEWEST_ROWS * kind.row.size):
                    quarter = max(most_bytes // 4 // kind.row.size, _FEWEST_ROWS)
                    self._rewrite(worker, kind, now_ns, min(old_rows, quarter), quarter)
                elif is_due:
                    self._rewrite(worker, kind, now_ns, old_rows, size)
            is_small = all(size <= _FEWEST_ROWS * kind.row.size for kind, size in files.sizes.items())
            if files.ended_ns and (is_due or is_small):
                del self._workers[worker]
            elif is_due:
                files.due_ns = now_ns + _PERIOD_NS

    def _rewrite(self, worker: str, kind: Kind, now_ns: int, old_rows: int, whole_rows: int) -> None:
        path, sizes, row_bytes = self._path(worker, kind), self._workers[worker].sizes, kind.row.size
        try:
            with open(path, "rb") as file:
                data = file.read()
            times_ns = [row[0] for row in kind.row.iter_unpack(data[: len(data) - len(data) % row_bytes])]
            older = max(sum(time_ns < now_ns - _WHOLE_NS for time_ns in times_ns), len(times_ns) - whole_rows)
            kept = sparser(data[: older * row_bytes], kind, old_rows, now_ns - self._capture.start_ns)
            if freed := older * row_bytes - len(kept):
                with open(f"{path}.tmp", "wb") as file:
                    file.writelines((kept, data[older * row_bytes :]))
                os.rename(f"{path}.tmp", path)
                self._capture.control.adjust(-freed, 0, 0)
            sizes[kind] = len(data) - freed
        except FileNotFoundError:
            sizes[kind] = 0
        except OSError:  # the disk is full, and the file is as it was
            with contextlib.suppress(OSError):
                os.unlink(f"{path}.tmp")

    def _files_of(self, worker: str) -> _Files:
        return self._workers.setdefault(worker, _Files(self._capture.start_ns + _UNTOUCHED_NS))

    def _path(self, worker: str, kind: Kind) -> str:
        return f"{self._capture.path}/{worker}{kind.ending}"
