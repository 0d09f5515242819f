"""Whom a capture selects. Each worker decides for itself; the daemon decides for those that are silent."""

from __future__ import annotations

from forksafe_prof._base.fields import Fields, pack_fields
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

    def includes_report(self, report: Fields) -> bool:
        """By what a worker last told the daemon. The rule is in C, since the monitor applies it too."""
        return core.is_selected(pack_fields(self.as_fields()), pack_fields(report))

    def includes_family(self, lineage: Lineage, namespace: int) -> bool:
        """For a process whose names are not known."""
        names = {"job": self.job, "role": self.role, "slurm_job": self.slurm_job}
        return self.includes_report(names | {"lineage": pack_lineage(lineage), "namespace": str(namespace)})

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
