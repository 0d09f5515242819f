"""Gives IPython's cells their names, in place of the file names that were made up for them."""

import os
import re

from forksafe_prof._spool import cells

_TERMINAL_FILE = re.compile(r"<ipython-input-(\d+)-[0-9a-f]+>")
# The user's code too, although a report takes names in angle brackets for Python's own.
_TIMED = {"<timed exec>": "Cell %time", "<timed eval>": "Cell %time", "<magic-timeit>": "Cell %timeit"}


class CellNames:
    def __init__(self) -> None:
        self._spool = ""
        self._by_file: dict[str, tuple[str, str]] = {}
        self.hashes: dict[str, str] = {}  # by name, of the cells that `name_of` has named

    def read_beside(self, segment: str) -> None:
        if (spool := os.path.dirname(segment)) != self._spool:
            self._spool = spool
            self._by_file |= cells.read(spool)

    def name_of(self, file: str) -> str:
        """Any other file keeps its own."""
        if found := self._by_file.get(file):
            name, self.hashes[found[0]] = found
            return name
        if file.startswith("<") and (match := _TERMINAL_FILE.fullmatch(file)):
            return f"Cell In[{match[1]}]"
        return _TIMED.get(file, file)
