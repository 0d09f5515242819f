"""The time of torch's modules, from the frames that stand for them in a stack."""

import re
from collections.abc import Iterator
from typing import Any

from forksafe_prof._report import frames
from forksafe_prof._report.frames import Function
from forksafe_prof._report.stacks import Profile, Stack, Time

_PREFIX = "nn.Module: "
# A module that its caller holds, as `h.3 (Block)`. Any other has only its class, or Kineto's `Linear_0`.
_HELD = re.compile(r"(.*) \((.*)\)", re.DOTALL)
# A model has the same paths whether it is called through one of these or not.
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "OptimizedModule")
_LIST_INDEX = re.compile(r"(?<=\.)\d+(?![^.])")


def modules_of(stack: Stack) -> Iterator[Function]:
    """From the outermost, each with its path as the `name` and its class as the `file`.

    The items of a list share one path, as `h.*`, since they are the like layers of a model. A forward
    pass that backward repeats has none: its stack shows only the end of the path.
    """
    path = ""
    for function in (
        stack.functions() if stack.marks & (frames.FORWARD | frames.BACKWARD) == frames.FORWARD else ()
    ):
        if function.name.startswith(_PREFIX) and not function.file:
            name = function.name.removeprefix(_PREFIX)
            held = _HELD.fullmatch(name)
            if held and path in _WRAPPERS:
                path = held[2]
                yield Function(path)
            elif held:
                path = f"{path}.{_LIST_INDEX.sub('*', held[1])}".removeprefix(".")
                yield Function(path, held[2])
            else:
                path = name
                yield Function(path)


def describe_modules(profile: Profile, count: int) -> list[dict[str, Any]]:
    """A module's self time leaves out the modules that it calls."""
    paths = {stack: list(modules_of(stack)) for stack in profile.times}
    total = profile.by(lambda stack: set(paths[stack]))
    own: dict[Function, Time] = profile.by(lambda stack: paths[stack][-1:])
    return [
        {
            "name": module.name,
            "class": module.file or None,
            "self_s": time.wall_ns / 1e9,
            "total_s": total[module].wall_ns / 1e9,
        }
        for module, time in list(own.items())[:count]
    ]
