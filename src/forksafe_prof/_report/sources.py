"""The text of the lines in a report.

A trace may come from a stranger, and may name any file. So a line is shown only from Python source whose
whole content has the hash that the trace gives: the trace's author had that file already.
"""

from collections.abc import Iterable

from forksafe_prof._base.source import read_source
from forksafe_prof._report import model
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Process

_LONGEST_LINE = 200


def source_of(lines: Iterable[Function], processes: Iterable[Process]) -> dict[Function, str]:
    """Leaves out the lines of a file unless it holds what all these processes ran from it."""
    by_file: dict[str, list[Function]] = {}
    for line in lines:
        by_file.setdefault(line.file, []).append(line)
    hashes: dict[str, str] = {}
    for process in processes:
        for file, sha256 in process.rows(model.SOURCES):
            if file in by_file and hashes.setdefault(file, sha256) != sha256:
                hashes[file] = ""
    found: dict[Function, str] = {}
    for file, sha256 in hashes.items():
        if sha256 and (source := read_source(file)) and source.sha256() == sha256:
            texts = source.lines()
            found |= {at: _shortened(texts[at.line - 1]) for at in by_file[file] if 0 < at.line <= len(texts)}
    return found


def _shortened(text: str) -> str:
    text = text.strip()
    return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 3] + "..."
