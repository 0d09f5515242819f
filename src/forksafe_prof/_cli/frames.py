"""A stack as lines of text, for `stacks` and `snapshot`."""

import itertools
from collections.abc import Iterator
from typing import Any


def describe_frames(frames: list[dict[str, Any]], depth: int) -> Iterator[str]:
    """`frames` are the innermost of a stack that is `depth` deep. A run of equal frames gets one line."""
    if not frames:
        yield "(no Python frames)"
    if depth > len(frames):
        yield f"... {depth - len(frames)} outer frames"
    for frame, run in itertools.groupby(frames):
        count = len(list(run))
        yield f"{frame['name']} ({frame['file']}:{frame['line']})" + (f" x{count}" if count > 1 else "")
