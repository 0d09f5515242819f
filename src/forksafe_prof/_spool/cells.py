"""The spool's list of IPython's cells, whose code has made-up file names such as 572141009.py.

One list serves the whole capture, since a cell's functions also run in workers that know nothing of IPython.
"""

from __future__ import annotations

import os

# Bound now, so that the config thread does not call what the program's tests patch in for them.
from os import close, fsencode, write
from os import open as open_descriptor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

FILE_NAME = "cells"


def add(spool: str, cells: Iterable[tuple[str, str, str]], only_if_first: bool) -> None:
    """Each has a file name, a cell's name and a SHA-256. An error costs only the names, and is ignored."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | (os.O_EXCL if only_if_first else 0)
    try:
        descriptor = open_descriptor(f"{spool}/{FILE_NAME}", flags, 0o600)
        try:
            write(descriptor, fsencode("".join("\0".join(cell) + "\0\n" for cell in cells)))
        finally:
            close(descriptor)
    except OSError:
        pass


def read(spool: str) -> dict[str, tuple[str, str]]:
    """The name and hash of each file. A cell that was run again has its latest name."""
    try:
        with open(f"{spool}/{FILE_NAME}", "rb") as file:
            rows = [row.split("\0") for row in os.fsdecode(file.read()).split("\0\n")[:-1]]
    except OSError:
        return {}
    return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}
