"""Takes IPython's and the Jupyter kernel's own frames, tasks and idle threads out of a trace.

Left in, they would make every cell a callback that blocks an event loop, and outrank the cell in the tables.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from forksafe_prof._spool.sample import SampledFrame

_KERNEL = "IPKernelApp.start"
# Only under these is the shell the whole program. One that embeds a shell keeps all its frames.
_SHELLS = frozenset({_KERNEL, "IPythonKernel.do_execute", "TerminalIPythonApp.start"})
_SERVICE_THREADS = frozenset(
    {
        "BaseThread.run",
        "ControlThread.run",
        "GarbageCollectorThread.run",
        "Heartbeat.run",
        "HistorySavingThread.run",
        "IOPubThread._thread_main",
        "OutStream._watch_pipe_fd",
        "ParentPollerUnix.run",
    }
)
_STARTS = _SHELLS | _SERVICE_THREADS
_PACKAGES = re.compile(r"/(IPython|ipykernel|zmq)/")
_DISPATCH = re.compile(
    rf"{_PACKAGES.pattern}|/(tornado|traitlets|asyncio)/|/(ipykernel_launcher|threading|selectors)\.py$"
    r"|/bin/ipython3?$|^<frozen runpy>$"
)
_RUNS_A_CELL = "InteractiveShell.run_code"
# These follow a cell that has raised, and can take longer than the cell did. `%pdb` waits in the first.
_AFTER_AN_ERROR = ("InteractiveShell.showtraceback", "InteractiveShell._format_exception_for_storage")
_AWAIT = "(await)"
_KERNEL_TASKS = 2  # which carry out the request to run a cell


class UsersPart(NamedTuple):
    frames: Sequence[SampledFrame]
    kernel_tasks: int = 0  # in the count of its thread's tasks
    is_service: bool = False  # the thread serves the shell, and matters only when it competes with a cell


def is_shell(name: str, file: str) -> bool:
    """Whether a thread that runs this function is one of a shell's."""
    return name in _STARTS and bool(_PACKAGES.search(file))


def is_dispatch(file: str) -> bool:
    """Whether, in a shell's thread, its functions only wait for a request or lead to a cell."""
    return bool(_DISPATCH.search(file))


def users_part(frames: Sequence[SampledFrame]) -> UsersPart:
    """A cell's stack begins at the cell, as its traceback does."""
    starts = [at for at, frame in enumerate(frames) if frame.name in _STARTS and is_shell(*frame[:2])]
    if not starts:
        return UsersPart(frames)
    frames = frames[starts[0] :]
    names = [frame.name for frame in frames]
    tasks = _KERNEL_TASKS if names[0] == _KERNEL else 0
    if any(name in _AFTER_AN_ERROR for name in names):
        return UsersPart(())
    if _RUNS_A_CELL not in names[:-1]:
        return UsersPart(frames, tasks, is_service=_SHELLS.isdisjoint(names))
    cell = names.index(_RUNS_A_CELL) + 1
    return UsersPart([*(frame for frame in frames[:cell] if frame.name == _AWAIT), *frames[cell:]], tasks)
