"""A readable name for a process that was not given one."""

from __future__ import annotations

import os
import sys

from forksafe_prof._worker.imports import module_globals

FORKED = "forked child"
_PROCESSES = "multiprocessing.process"
_HELPERS = {
    "multiprocessing.resource_tracker": "resource tracker",
    "multiprocessing.forkserver": "fork server",
    "multiprocessing.spawn": "spawned worker",
}


def program_name() -> str:
    """The script or module that this interpreter runs. It works before `site` has finished, too."""
    argv = getattr(sys, "argv", None) or [""]
    first = str(argv[0])
    if first in ("-c", "-m"):
        # The interpreter's own options are gone from argv; the word before the rest is the code or module.
        given = sys.orig_argv[-len(argv)] if len(argv) <= len(sys.orig_argv) else ""
        if first == "-m":
            return given.partition("m")[2] if given.startswith("-") else given
        return next((role for module, role in _HELPERS.items() if f"from {module} " in given), "python -c")
    folder, name = os.path.split(first.rstrip("/"))
    return (os.path.basename(folder) if name == "__main__.py" else name).strip("-") or "python"


def multiprocessing_process() -> tuple[object, object]:
    """What `multiprocessing.current_process()` returns, and its name, with no import."""
    process = module_globals(_PROCESSES).get("_current_process")
    return process, getattr(process, "_name", None)


def multiprocessing_role(inherited: object) -> str | None:
    """A fork server's child renames the process object that it inherits, before it replaces it."""
    _, name = current = multiprocessing_process()
    return name if current != inherited and isinstance(name, str) and name != "MainProcess" else None


def ray_role() -> str | None:
    """All of Ray's workers run one script. An actor's process holds its one instance."""
    actors = getattr(module_globals("ray._private.worker").get("global_worker"), "actors", None)
    return (
        f"actor {type(next(iter(actors.copy().values()))).__name__}"
        if type(actors) is dict and actors
        else None
    )
