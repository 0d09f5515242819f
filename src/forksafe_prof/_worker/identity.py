"""Who this process is."""

from __future__ import annotations

import os
import sys

# Bound now, so that a runtime thread does not call what the host's tests put in its place.
from os import getpid

from forksafe_prof._base import procfs
from forksafe_prof._base.fields import Fields
from forksafe_prof._native import core
from forksafe_prof._spool import layout
from forksafe_prof._spool.selection import Lineage, Selection, pack_lineage
from forksafe_prof._worker import roles
from forksafe_prof._worker.integrations.torch.integration import integration
from forksafe_prof._worker.integrations.torch.roles import place

_MAX_TEXT = 1024
_MAX_LINEAGE = 256


class Identity:
    def __init__(self, parent: Identity | None = None, fork_ns: int = 0) -> None:
        self.pid = getpid()
        self.birth_ns = core.now_ns()
        self.id = layout.worker_id(self.pid, self.birth_ns)
        self.namespace = procfs.pid_namespace()
        self.fork_ns = fork_ns
        self.chosen_role: str | None = None
        self.slurm_job: str = parent.slurm_job if parent else os.environ.get("SLURM_JOB_ID", "")[:_MAX_TEXT]
        self.lineage: Lineage = ((self.pid, self.birth_ns),)
        if parent:
            self.ppid: int = parent.pid  # getppid() is wrong once the parent has gone
            self.parent_id: str = parent.id
            self.job: str = parent.job
            self.run: str = parent.run
            self.command: str = parent.command
            self._default_role = roles.FORKED
            self._inherited_process: object = roles.multiprocessing_process()
            self.lineage += parent.lineage
            if len(self.lineage) > _MAX_LINEAGE:
                self.lineage = self.lineage[: _MAX_LINEAGE // 2] + self.lineage[-_MAX_LINEAGE // 2 :]
        else:
            self.ppid = os.getppid()
            self.parent_id = ""
            self._default_role = roles.program_name()
            self._inherited_process = None
            place.read_environment(self._default_role)
            self.job = given_job() or made_up_job(self._default_role)
            self.run = os.environ.get("FSPROF_RUN", "")
            self.command = " ".join(sys.orig_argv)[:_MAX_TEXT]
            self.lineage += tuple((pid, self.birth_ns) for pid in procfs.ancestors(self.pid)[:_MAX_LINEAGE])

    @property
    def role(self) -> str:
        name = roles.multiprocessing_role(self._inherited_process)
        default = (not self.parent_id and roles.ray_role()) or self._default_role
        return (self.chosen_role or place.role(name) or name or default)[:_MAX_TEXT]

    def current(self) -> Fields:
        """What can change while the process runs."""
        torch = {"collector.torch": integration.state} if integration.state else {}
        return {"role": self.role, **place.distributed, **torch}

    def is_selected_by(self, selection: Selection) -> bool:
        in_family = selection.includes_family(self.lineage, self.namespace, self.run)
        return in_family and selection.includes_name(self.job, self.role, self.slurm_job)

    def for_spool(self) -> Fields:
        return self._names() | {"parent": self.parent_id, "fork_ns": str(self.fork_ns)}

    def for_daemon(self) -> Fields:
        return self._names() | {
            "worker": self.id,
            "ppid": str(self.ppid),
            "lineage": pack_lineage(self.lineage),
            "namespace": str(self.namespace),
            "run": self.run,
        }

    def _names(self) -> Fields:
        return {"role": self.role, "job": self.job, "command": self.command, "slurm_job": self.slurm_job}


def given_job() -> str:
    return (os.environ.get("FSPROF_JOB") or os.environ.get("SLURM_JOB_ID") or "")[:_MAX_TEXT]


def made_up_job(program: str) -> str:
    stem = "".join(
        c if c.isascii() and c.isalnum() else "_" for c in program.removesuffix(".py").split(" ")[0]
    )
    return f"{stem[:40]}-{getpid()}"
