"""`{host}` and `{rank}` in the name of a trace, so that one command line serves every task of a job."""

from __future__ import annotations

import os
import sys

from forksafe_prof._base.errors import UsageError
from forksafe_prof._base.mpi_variables import MPI_RANK_VARIABLES

HOST, RANK = "{host}", "{rank}"
# In order of precedence. Under srun, torchrun sets RANK as well as SLURM_PROCID, and RANK is the right one.
_RANK_VARIABLES = ("RANK", *MPI_RANK_VARIABLES, "SLURM_PROCID")


def fill_in(path: str) -> str:
    path = with_host(path, os.uname().nodename)
    return path.replace(RANK, _rank(path)) if RANK in path else path


def with_host(path: str, host: str) -> str:
    return path.replace(HOST, host.replace("/", "_"))


def _rank(path: str) -> str:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return str(distributed.get_rank())
    for name in _RANK_VARIABLES:
        if os.environ.get(name, "").isdecimal():
            return os.environ[name]
    raise UsageError(
        f"cannot fill in {RANK} in {path!r}: none of {', '.join(_RANK_VARIABLES)} is set; "
        "for a file for each rank of one capture, use --per-process"
    )
