"""Where a thread stands: its line of the user's code, and what the library that it called there is doing."""

import os
from typing import Any, NamedTuple

from forksafe_prof._report import frames
from forksafe_prof._report.frames import Function

StackData = dict[str, Any]  # a worker, a thread or a stack, as docs/hangs.md describes them

COLLECTIVE, BACKWARD, GPU_SYNC, BATCH, OTHER = "collective", "backward", "gpu-sync", "batch", "other"
# In order of precedence: a collective that runs inside backward is known to wait, and backward is not.
_ACTIVITIES = {
    COLLECTIVE: frames.COLLECTIVE,
    GPU_SYNC: frames.GPU_SYNC,
    BACKWARD: frames.BACKWARD,
    BATCH: frames.WAIT_FOR_BATCH,
}


class Place(NamedTuple):
    activity: str
    call: str  # the library's function that it is in; empty in the user's own line, or in C called from there
    # The frames that lead there, each with its current line. Files lack their folders, which hosts need not
    # share. It leaves out how a launcher began the rank, and the inside of a wait, which may poll.
    path: tuple[Function, ...]


def functions_of(stack_frames: list[StackData]) -> list[Function]:
    return [Function(frame["name"], frame["file"], frame["line"]) for frame in stack_frames]


def own_frame_at(stack_frames: list[StackData]) -> int | None:
    """The index of the innermost frame of the user's own code."""
    functions = functions_of(stack_frames)
    return next((at for at in reversed(range(len(functions))) if functions[at].is_own_code()), None)


def is_joining(stack: StackData) -> bool:
    """True if it waits for another thread to end."""
    return any(function.marks() & frames.THREAD_JOIN for function in functions_of(stack["frames"][-2:]))


def locate(stack: StackData) -> Place:
    functions = functions_of(stack["frames"])
    # Only what the user's innermost line called counts: a hook that is stuck inside backward is not a wait.
    first = 0 if stack["own_at"] is None else stack["own_at"] + 1
    marks = {at: functions[at].marks() for at in range(first, len(functions))}
    marked = ((name, at) for name, mark in _ACTIVITIES.items() for at in marks if marks[at] & mark)
    activity, last = next(marked, (OTHER, len(functions) - 1))
    if activity == COLLECTIVE and all(function.is_in("threading.py") for function in functions[last:]):
        activity, last = OTHER, len(functions) - 1  # a barrier among threads, which no other rank can join
    if activity == OTHER:
        call = " > ... > ".join(dict.fromkeys(f.name for f in functions[first:][:1] + functions[first:][-1:]))
    else:
        call = functions[last].name
    outermost = next((at for at, function in enumerate(functions) if function.is_own_code()), 0)
    path = (f._replace(file=os.path.basename(f.file)) for f in functions[outermost : last + 1])
    return Place(activity, call, tuple(path))
