"""A stack as lines of text, for `stacks` and `snapshot`."""

import itertools
from collections.abc import Iterator
from typing import Any


def describe_frames(
    frames: list[dict[str, Any]], depth: int, cut_at: int = 0, sources: dict[int, str] | None = None
) -> Iterator[str]:
    """`frames` are of a stack that is `depth` deep. Those that it lacks came before `frames[cut_at]`.

    `sources` has the text to show under some of them, by index.
    """
    if not frames:
        yield "(no Python frames)"
    numbered = list(enumerate(frames))
    yield from _describe_runs(numbered[:cut_at], sources or {})
    if depth > len(frames):
        yield f"... {depth - len(frames)} {'more' if cut_at else 'outer'} frames"
    yield from _describe_runs(numbered[cut_at:], sources or {})


def describe_frame(frame: dict[str, Any]) -> str:
    return f"{frame['name']} ({frame['file']}:{frame['line']})" if frame["file"] else str(frame["name"])


def _describe_runs(numbered: list[tuple[int, dict[str, Any]]], sources: dict[int, str]) -> Iterator[str]:
    """A run of equal frames gets one line."""
    for frame, run in itertools.groupby(numbered, lambda pair: pair[1]):
        indexes = [index for index, _ in run]
        yield describe_frame(frame) + (f" x{len(indexes)}" if len(indexes) > 1 else "")
        if indexes[-1] in sources:
            yield f"  {sources[indexes[-1]]}"
