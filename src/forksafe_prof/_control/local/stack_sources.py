"""The source lines that go with a worker's stacks. They are read on its host, where the files are."""

import functools
from collections.abc import Iterator

from forksafe_prof._base.procfs import TICK_NS
from forksafe_prof._base.source import read_source
from forksafe_prof._report.live.places import StackData

_START_ERROR_NS = 2 * TICK_NS  # a process's start is given as earlier than it was, by up to this
_LONGEST_LINE = 400


class Sources:
    """Reads each file once."""

    def __init__(self) -> None:
        self._read = functools.cache(_read)

    def add_to(self, worker: StackData, started_ns: int) -> None:
        """Gives each stack the lines of its innermost frame, and of the innermost of the user's own.

        `started_ns` is in Unix time, or 0 if it is not known. A file that changed later may not be the one
        that runs, so its `text` is None.
        """
        for stack in _stacks(worker):
            stack["sources"] = []
            for at in sorted({stack["own_at"], len(stack["frames"]) - 1} - {None, -1}):
                frame = stack["frames"][at]
                lines, changed_ns = self._read(frame["file"])
                if started_ns and changed_ns > started_ns + _START_ERROR_NS:
                    stack["sources"].append({"at": at, "text": None})
                elif 0 < frame["line"] <= len(lines):
                    text = lines[frame["line"] - 1].strip()[:_LONGEST_LINE]
                    stack["sources"].append({"at": at, "text": text})


def _read(path: str) -> tuple[list[str], int]:
    source = read_source(path)
    return (source.lines(), source.changed_ns) if source else ([], 0)


def _stacks(worker: StackData) -> Iterator[StackData]:
    for thread in worker["threads"]:
        yield from (thread, *thread.get("tasks", ()))
    for fork in worker["forks"]:
        yield from filter(None, (fork["forker"], *fork["other_threads"]))
