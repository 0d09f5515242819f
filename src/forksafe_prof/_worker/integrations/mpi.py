"""MPI: a process's rank, and a job id that all ranks of one mpirun share. Both come from the launcher."""

from __future__ import annotations

import os

from forksafe_prof._base import procfs
from forksafe_prof._base.mpi_variables import MPI_RANK_VARIABLES
from forksafe_prof._native import core
from forksafe_prof._worker.integrations.contract import Integration
from forksafe_prof._worker.rank import rank

# Of Intel MPI, MVAPICH, Open MPI and others on PMIx, and HPE's launcher. Each is the same on every host.
_JOB_VARIABLES = ("I_MPI_HYDRA_UUID", "MPIRUN_ID", "PMIX_NAMESPACE", "PALS_APID")
_MAX_PROC_FILE_BYTES = 1 << 20


class MpiIntegration(Integration):
    def identify(self, program: str) -> None:
        if name := _rank_variable():
            rank.claim(os.environ[name], _world_size(name), unless_named=True)

    def shared_job(self) -> str:
        if not (name := _rank_variable()):
            return ""
        # What follows an @ in Open MPI's namespace differs for the ranks that MPI_Comm_spawn adds.
        given = (os.environ.get(variable, "").partition("@")[0] for variable in _JOB_VARIABLES)
        return f"mpi-{next(filter(None, given), '') or _launcher_id(name)}"


def _world_size(rank_variable: str) -> str:
    size = os.environ.get(MPI_RANK_VARIABLES[rank_variable], "")
    return size if size.isdecimal() else ""


def _rank_variable() -> str | None:
    """None in a job of one rank too. A shell from `srun --pty` is one, and its programs are no ranks."""
    name = next((name for name in MPI_RANK_VARIABLES if os.environ.get(name, "").isdecimal()), None)
    return name if name and _world_size(name) != "1" else None


def _launcher_id(rank_variable: str) -> str:
    """For a launcher that gives no id. It is the nearest ancestor that does not have this rank.

    MPICH's is a proxy on each host, and they all have mpirun's address in their command lines.
    """
    entry = os.fsencode(f"{rank_variable}={os.environ[rank_variable]}")
    outside = (pid for pid in procfs.ancestors(os.getpid()) if entry not in _words(pid, "environ"))
    launcher = next(outside, os.getppid())
    command = _words(launcher, "cmdline")
    if b"--control-port" in command[:-1]:
        return os.fsdecode(command[command.index(b"--control-port") + 1])
    return str(launcher)


def _words(pid: int, file: str) -> list[bytes]:
    try:
        return core.read_file(f"/proc/{pid}/{file}", _MAX_PROC_FILE_BYTES).split(b"\0")
    except OSError:
        return []
