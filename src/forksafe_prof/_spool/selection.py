"""Whom a capture selects. Each worker decides for itself; the daemon decides for those that are silent."""

from __future__ import annotations

from forksafe_prof._base.fields import Fields
from forksafe_prof._native import core

Lineage = tuple[tuple[int, int], ...]  # pids, each with a time at which it ran, since pids are reused


def pack_lineage(lineage: Lineage) -> str:
    return " ".join(f"{pid}:{moment_ns}" for pid, moment_ns in lineage)


def unpack_lineage(text: str) -> Lineage:
    return tuple((int(pid), int(moment)) for pid, _, moment in (item.partition(":") for item in text.split()))


class Selection:
    """Every filter that is given must match. With none, everyone does."""

    def __init__(
        self,
        roots: Lineage = (),
        job: str = "",
        role: str = "",
        run: str = "",
        namespace: int = 0,
        slurm_job: str = "",
    ):
        self.roots = roots  # with their start times; their descendants match too
        self.job = job
        self.role = role
        self.run = run  # FSPROF_RUN; it finds descendants even after a process in between has ended
        self.namespace = namespace  # the pid namespace of the roots
        self.slurm_job = slurm_job  # separate from `job`, which FSPROF_JOB can override
        self.born_ns = 0  # the roots' descendants match only if they were born since

    def includes_family(self, lineage: Lineage, namespace: int, run: str = "") -> bool:
        if not self.roots or (self.run and run == self.run):
            return True
        starts = dict(self.roots)
        if lineage and lineage[0][1] < self.born_ns:
            lineage = lineage[:1]
        # An ancestor that ran before a root started is another process, which had the same pid.
        return namespace == self.namespace and any(
            pid in starts and seen_ns >= starts[pid] for pid, seen_ns in lineage
        )

    def includes_name(self, job: str, role: str, slurm_job: str = "") -> bool:
        if self.job not in ("", job) or self.slurm_job not in ("", slurm_job):
            return False
        return self.role in ("", role) or core.glob_matches(_as_bytes(self.role), _as_bytes(role))

    def includes_report(self, report: Fields) -> bool:
        """By what a worker last told the daemon."""
        lineage = unpack_lineage(report.get("lineage", ""))
        in_family = self.includes_family(lineage, int(report.get("namespace", 0)), report.get("run", ""))
        return in_family and self.includes_name(
            *(report.get(key, "") for key in ("job", "role", "slurm_job"))
        )

    def as_fields(self) -> Fields:
        return {
            "select.roots": pack_lineage(self.roots),
            "select.job": self.job,
            "select.role": self.role,
            "select.run": self.run,
            "select.namespace": str(self.namespace),
            "select.slurm_job": self.slurm_job,
            "select.born": str(self.born_ns),
        }

    @classmethod
    def from_fields(cls, fields: Fields) -> Selection:
        self = cls(
            unpack_lineage(fields["select.roots"]),
            fields["select.job"],
            fields["select.role"],
            fields["select.run"],
            int(fields["select.namespace"]),
            fields.get("select.slurm_job", ""),
        )
        self.born_ns = int(fields.get("select.born", 0))
        return self


def _as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace").replace(b"\0", b"?")
