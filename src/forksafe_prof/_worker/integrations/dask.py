"""Dask's distributed scheduler: numbers its workers, which all have one name in multiprocessing."""

from __future__ import annotations

import sys

from forksafe_prof._worker.imports import module_globals
from forksafe_prof._worker.integrations.contract import Integration

_PROCESS_NAME = "Dask Worker process (from Nanny)"


class DaskIntegration(Integration):
    def __init__(self) -> None:
        self._command_role: str | None = None

    def identify(self, program: str) -> None:
        arguments = getattr(sys, "argv", [])[1:] if program == "dask" else []
        if arguments[:1] == ["scheduler"]:
            self._command_role = "dask scheduler"
        elif arguments[:1] == ["worker"]:  # which only watches over its workers, unless it is the one worker
            self._command_role = "dask worker 0" if "--no-nanny" in arguments else "launcher"

    def reset_in_child(self) -> None:
        self._command_role = None

    def role(self, so_far: str | None) -> str | None:
        return _worker_role() if so_far == _PROCESS_NAME else so_far or self._command_role


def _worker_role() -> str:
    """With Dask's own name for it if that is a number, as in a LocalCluster. Otherwise in order of birth."""
    process = module_globals("multiprocessing.process").get("_current_process")
    # Its first argument is a partial function, which is given another that makes the worker.
    run = next(iter(getattr(process, "_args", ())), None)
    make_worker = getattr(run, "keywords", {}).get("worker_factory")
    name = getattr(make_worker, "keywords", {}).get("name")
    if type(name) is int:
        return f"dask worker {name}"
    place = getattr(process, "_identity", ())  # empty while a spawned child has only its name
    return f"dask worker {place[-1] - 1}" if place else "dask worker"
