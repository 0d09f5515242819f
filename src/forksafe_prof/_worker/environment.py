"""The variables that arm this process's new interpreters: spawn, forkserver and subprocess children."""

from __future__ import annotations

import os

from forksafe_prof._native import core
from forksafe_prof._worker.rank import rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from forksafe_prof._worker.worker import Worker

_changed: dict[str, tuple[str | None, str]] = {}  # by name: the program's value, and ours
_moved: set[str] = set()  # those whose entry from exec is kept under another name, for setproctitle's sake


def export(worker: Worker) -> None:
    wanted = {"FSPROF": os.environ.get("FSPROF") or "1"}  # a value that did not stop us arms a child too
    if not os.environ.get("FSPROF_JOB") and not os.environ.get("SLURM_JOB_ID"):
        wanted["FSPROF_JOB"] = worker.identity.job
    wanted |= rank.variables
    # As absolute paths, since a child may start in another folder.
    if os.environ.get("FSPROF_DIR"):
        wanted["FSPROF_DIR"] = worker.home
    if worker.config.path:
        wanted["FSPROF_CONFIG"] = worker.config.path
    for name, value in wanted.items():
        if os.environ.get(name) != value:
            _changed[name] = (os.environ.get(name), value)
            if core.move_variable_out(name, name.lower()):
                _moved.add(name)
            os.environ[name] = value


def restore() -> None:
    """Undoes `export`, except where the program has set a value of its own since."""
    while _changed:
        name, (original, ours) = _changed.popitem()
        if os.environ.get(name) != ours:
            continue
        if original is None:
            del os.environ[name]
        else:
            os.environ[name] = original
    while _moved:
        name = _moved.pop()
        core.move_variable_back(name, name.lower())
