"""A readable name for a process that was not given one."""

from __future__ import annotations

import os
import sys

FORKED = "forked child"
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


def multiprocessing_process() -> object:
    """What `multiprocessing.current_process()` returns, with no import."""
    return getattr(sys.modules.get("multiprocessing.process"), "_current_process", None)


def multiprocessing_role(inherited: object) -> str | None:
    process = multiprocessing_process()
    name = None if process is inherited else getattr(process, "_name", None)
    return name if isinstance(name, str) and name != "MainProcess" else None
