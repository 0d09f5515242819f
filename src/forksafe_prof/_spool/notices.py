"""What a worker tells a capture's owner while the capture runs.

A notice is a symbolic link whose target is its text. Writing one needs no file descriptor, and is atomic.
"""

from __future__ import annotations

import os

# Bound now, so that the config thread does not call what the program's tests patch in for them.
from os import rename, symlink, unlink

HOLD = "hold"  # it has events in memory, and will save them when it sees the window's end
STEPS = "steps"  # it has training steps; the text is a `Stretch`


class Stretch:
    """The whole steps that a process has recorded."""

    def __init__(self, first: int = 0, count: int = 0, start_ns: int = 0, end_ns: int = 0) -> None:
        self.first, self.count, self.start_ns, self.end_ns = first, count, start_ns, end_ns

    def as_text(self) -> str:
        return f"{self.first} {self.count} {self.start_ns} {self.end_ns}"


def post(prefix: str, kind: str, text: str | None) -> None:
    """A `text` of None withdraws it. Errors are ignored: at worst the owner ends early, or at its timeout."""
    path = f"{prefix}.{kind}"
    try:
        if text is None:
            unlink(path)
        else:
            symlink(text, f"{path}.tmp")
            rename(f"{path}.tmp", path)
    except OSError:
        pass


def read(spool: str, kind: str) -> dict[str, str]:
    """The text of each worker's notice of this kind, by worker id."""
    found = {}
    for name in os.listdir(spool):
        if name.endswith(f".{kind}"):
            try:
                found[name.partition(".")[0]] = os.readlink(f"{spool}/{name}")
            except OSError:
                continue
    return found


def stretches(spool: str) -> dict[str, Stretch]:
    texts = {worker: text.split() for worker, text in read(spool, STEPS).items()}
    return {w: Stretch(*map(int, t)) for w, t in texts.items() if len(t) == 4 and all(map(str.isdecimal, t))}
