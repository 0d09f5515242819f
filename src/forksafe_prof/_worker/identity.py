"""Who this process is: its ids, its ancestors, its job and its role."""

from __future__ import annotations

import os
import sys

# Imported by name, so that our threads never call a mock that the program's tests put in its place.
from os import getpid

from forksafe_prof._base import PACKAGE_FOLDER, procfs
from forksafe_prof._base.clocks import wall_less_monotonic_ns
from forksafe_prof._base.fields import Fields
from forksafe_prof._native import core
from forksafe_prof._spool import layout
from forksafe_prof._spool.selection import Lineage, pack_lineage
from forksafe_prof._worker.integrations.table import INTEGRATIONS
from forksafe_prof._worker.rank import rank

_MAX_TEXT = 1024
_MAX_LINEAGE = 256


class Identity:
    """Made at arming, from the environment; and in a forked child, from its `parent`'s."""

    def __init__(self, parent: Identity | None = None, fork_ns: int = 0) -> None:
        self.pid = getpid()
        self.birth_ns = core.now_ns()
        self.id = layout.worker_id(self.pid, self.birth_ns)
        self.namespace = procfs.pid_namespace()
        self.chosen_role: str | None = None
        self.lineage: Lineage = ((self.pid, self.birth_ns),)
        if parent:
            self.ppid: int = parent.pid  # getppid() is wrong once the parent has gone
            self._default_role = "forked child"
            self.lineage += parent.lineage
            if len(self.lineage) > _MAX_LINEAGE:
                self.lineage = self.lineage[: _MAX_LINEAGE // 2] + self.lineage[-_MAX_LINEAGE // 2 :]
        else:
            self.ppid = os.getppid()
            self._default_role = program_name()
            for integration in INTEGRATIONS:
                integration.identify(self._default_role)
            self.lineage += tuple((pid, self.birth_ns) for pid in procfs.ancestors(self.pid)[:_MAX_LINEAGE])
        # What never changes, for the daemon, the spool and a ring alike.
        self.fixed: Fields = (parent.fixed if parent else self._inheritable_fields()) | {
            "worker": self.id,
            "ppid": str(self.ppid),
            "lineage": pack_lineage(self.lineage),
            "namespace": str(self.namespace),
            "parent": parent.id if parent else "",
            "fork_ns": str(fork_ns),
        }

    def _inheritable_fields(self) -> Fields:
        fields = {
            "job": given_job() or made_up_job(self._default_role),
            "slurm_job": os.environ.get("SLURM_JOB_ID", "")[:_MAX_TEXT],
            "run": os.environ.get("FSPROF_RUN", ""),
            "command": " ".join(sys.orig_argv)[:_MAX_TEXT],
            "package": PACKAGE_FOLDER,
            "boot": procfs.boot_id(),
        }
        try:
            if found := procfs.stat(self.pid):
                fields["started_ns"] = str(found.start_ns + wall_less_monotonic_ns())
        except OSError:
            pass  # then no source is shown, since nobody can tell whether it has changed
        return fields

    @property
    def job(self) -> str:
        return self.fixed["job"]

    @property
    def role(self) -> str:
        return self.current()["role"]

    def current(self) -> Fields:
        """What can change while the process runs."""
        name = None
        for integration in INTEGRATIONS:
            name = integration.role(name)
        fields = {"role": name or self._default_role} | rank.fields(name)
        fields["role"] = (self.chosen_role or fields["role"])[:_MAX_TEXT]
        for integration in INTEGRATIONS:
            fields |= integration.facts()
        return fields


def program_name() -> str:
    """The script or module that this interpreter runs. It works before `site` has finished, too."""
    argv = getattr(sys, "argv", None) or [""]
    first = str(argv[0])
    if first in ("-c", "-m"):
        # The interpreter's own options are gone from argv; the word before the rest is the code or module.
        given = sys.orig_argv[-len(argv)] if len(argv) <= len(sys.orig_argv) else ""
        module = given.partition("m")[2] if given.startswith("-") else given
        helpers = (helper for integration in INTEGRATIONS for helper in integration.helper_programs)
        plain_name = module if first == "-m" else "python -c"
        return next((name for piece, name in helpers if piece in given), plain_name)
    folder, name = os.path.split(first.rstrip("/"))
    return (os.path.basename(folder) if name == "__main__.py" else name).strip("-") or "python"


def given_job() -> str:
    return (os.environ.get("FSPROF_JOB") or os.environ.get("SLURM_JOB_ID") or "")[:_MAX_TEXT]


def made_up_job(program: str) -> str:
    for integration in INTEGRATIONS:
        if job := integration.shared_job():
            return job[:_MAX_TEXT]
    stem = "".join(
        c if c.isascii() and c.isalnum() else "_" for c in program.removesuffix(".py").split(" ")[0]
    )
    return f"{stem[:40]}-{getpid()}"
