"""A stack as lines of text, for `stacks` and `snapshot`."""

import itertools
from collections.abc import Iterator
from typing import Any


def describe_frames(frames: list[dict[str, Any]], depth: int, cut_at: int = 0) -> Iterator[str]:
    """`frames` are of a stack that is `depth` deep. Those that it lacks came before `frames[cut_at]`."""
    if not frames:
        yield "(no Python frames)"
    yield from _describe_runs(frames[:cut_at])
    if depth > len(frames):
        yield f"... {depth - len(frames)} {'more' if cut_at else 'outer'} frames"
    yield from _describe_runs(frames[cut_at:])


def _describe_runs(frames: list[dict[str, Any]]) -> Iterator[str]:
    """A run of equal frames gets one line."""
    for frame, run in itertools.groupby(frames):
        count = len(list(run))
        place = f" ({frame['file']}:{frame['line']})" if frame["file"] else ""
        yield frame["name"] + place + (f" x{count}" if count > 1 else "")
