"""What a capture's owner saw from outside: the part of the result that workers cannot write themselves."""

from __future__ import annotations

import os

from forksafe_prof._base import procfs
from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.fields import Fields, pack_fields, unpack_fields
from forksafe_prof._spool import layout
from forksafe_prof._spool.segments import namespace_of, segments_by_worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from forksafe_prof._spool.capture import Capture

_PROGRAM = "program"


class Observed:
    def __init__(self) -> None:
        # Each has `outcome`, `reason` and `pid`, and may have `worker`, `ppid`, `role` and `job`.
        # What a process recorded itself takes precedence.
        self.processes: list[Fields] = []
        # Workers' children that are not Python. `under` is the pid of the nearest worker above.
        self.programs: list[Fields] = []
        self.alive: set[str] = set()  # workers that outlived the window
        # Whether a worker that ends is reported as "exited". Under `fsprof run` they all end, so it is not.
        self.names_exits = False
        self.ready_ns = 0  # when the owner had waited for its workers, if it did
        self.resources = "ok"

    def note_survivors(self, capture: Capture) -> None:
        for worker, paths in segments_by_worker(capture.path).items():
            if namespace_of(paths[0]) == capture.namespace and procfs.is_alive(
                *layout.split_worker_id(worker)
            ):
                self.alive.add(worker)

    def save(self, spool: str) -> None:
        """Only `fsprof recover` reads this, if the export fails. So an error here is ignored."""
        fields = {
            "alive": " ".join(self.alive),
            "names_exits": str(int(self.names_exits)),
            "ready_ns": str(self.ready_ns),
            "resources": self.resources,
        }
        for prefix, entries in (("", self.processes), (_PROGRAM, self.programs)):
            for index, entry in enumerate(entries):
                fields |= {f"{prefix}{index}.{name}": value for name, value in entry.items()}
        try:
            with open(f"{spool}/observed.tmp", "wb") as file:
                file.write(pack_fields(fields))
            os.rename(f"{spool}/observed.tmp", f"{spool}/observed")
        except OSError:
            pass

    @classmethod
    def load(cls, spool: str) -> Observed:
        """Empty if the owner did not live to save it."""
        self = cls()
        try:
            with open(f"{spool}/observed", "rb") as file:
                fields = unpack_fields(file.read())
            self.alive = set(fields["alive"].split())
            self.names_exits = fields["names_exits"] == "1"
            self.ready_ns = int(fields["ready_ns"])
            self.resources = fields["resources"]
        except (OSError, FormatError, KeyError, ValueError):
            return cls()
        processes: dict[str, Fields] = {}
        for key, value in fields.items():
            index, dot, name = key.partition(".")
            if dot:
                processes.setdefault(index, {})[name] = value
        self.processes = [entry for index, entry in processes.items() if not index.startswith(_PROGRAM)]
        self.programs = [entry for index, entry in processes.items() if index.startswith(_PROGRAM)]
        return self
