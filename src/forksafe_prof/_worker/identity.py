"""Who this process is: its ids, its ancestors, its job and its role."""

from __future__ import annotations

import os
import sys

# Imported by name, so that our threads never call a mock that the program's tests put in its place.
from os import getpid

from forksafe_prof._base import procfs
from forksafe_prof._base.fields import Fields
from forksafe_prof._native import core
from forksafe_prof._spool import layout
from forksafe_prof._spool.selection import Lineage, Selection, pack_lineage
from forksafe_prof._worker.integrations.table import INTEGRATIONS

_MAX_TEXT = 1024
_MAX_LINEAGE = 256


class Identity:
    """Made at arming, from the environment; and in a forked child, from its `parent`'s."""

    def __init__(self, parent: Identity | None = None, fork_ns: int = 0) -> None:
        self.pid = getpid()
        self.birth_ns = core.now_ns()
        self.id = layout.worker_id(self.pid, self.birth_ns)
        self.namespace = procfs.pid_namespace()
        self.fork_ns = fork_ns
        self.chosen_role: str | None = None
        self.variables: Fields = {}  # what integrations want new interpreters to inherit; set only at arming
        self.slurm_job: str = parent.slurm_job if parent else os.environ.get("SLURM_JOB_ID", "")[:_MAX_TEXT]
        self.lineage: Lineage = ((self.pid, self.birth_ns),)
        if parent:
            self.ppid: int = parent.pid  # getppid() is wrong once the parent has gone
            self.parent_id: str = parent.id
            self.job: str = parent.job
            self.run: str = parent.run
            self.command: str = parent.command
            self._default_role = "forked child"
            self.lineage += parent.lineage
            if len(self.lineage) > _MAX_LINEAGE:
                self.lineage = self.lineage[: _MAX_LINEAGE // 2] + self.lineage[-_MAX_LINEAGE // 2 :]
        else:
            self.ppid = os.getppid()
            self.parent_id = ""
            self._default_role = program_name()
            for integration in INTEGRATIONS:
                self.variables |= integration.identify(self._default_role)
            self.job = given_job() or made_up_job(self._default_role)
            self.run = os.environ.get("FSPROF_RUN", "")
            self.command = " ".join(sys.orig_argv)[:_MAX_TEXT]
            self.lineage += tuple((pid, self.birth_ns) for pid in procfs.ancestors(self.pid)[:_MAX_LINEAGE])

    @property
    def role(self) -> str:
        role = None
        for integration in INTEGRATIONS:
            role = integration.role(role)
        return (self.chosen_role or role or self._default_role)[:_MAX_TEXT]

    def role_version(self) -> list[object]:
        """Cheaper than `role`. It changes when a library renames this process without telling us."""
        return [integration.role_version() for integration in INTEGRATIONS]

    def current(self) -> Fields:
        """What can change while the process runs."""
        fields = {"role": self.role}
        for integration in INTEGRATIONS:
            fields |= integration.facts()
        return fields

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


def program_name() -> str:
    """The script or module that this interpreter runs. It works before `site` has finished, too."""
    argv = getattr(sys, "argv", None) or [""]
    first = str(argv[0])
    if first in ("-c", "-m"):
        # The interpreter's own options are gone from argv; the word before the rest is the code or module.
        given = sys.orig_argv[-len(argv)] if len(argv) <= len(sys.orig_argv) else ""
        if first == "-m":
            return given.partition("m")[2] if given.startswith("-") else given
        helpers = (helper for integration in INTEGRATIONS for helper in integration.helper_programs)
        return next((name for code, name in helpers if code in given), "python -c")
    folder, name = os.path.split(first.rstrip("/"))
    return (os.path.basename(folder) if name == "__main__.py" else name).strip("-") or "python"


def given_job() -> str:
    return (os.environ.get("FSPROF_JOB") or os.environ.get("SLURM_JOB_ID") or "")[:_MAX_TEXT]


def made_up_job(program: str) -> str:
    stem = "".join(
        c if c.isascii() and c.isalnum() else "_" for c in program.removesuffix(".py").split(" ")[0]
    )
    return f"{stem[:40]}-{getpid()}"
