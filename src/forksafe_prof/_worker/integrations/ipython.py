"""IPython and Jupyter: tells each capture which cell each made-up file name stands for."""

from __future__ import annotations

from forksafe_prof._spool import cells
from forksafe_prof._worker.collectors.contract import Collector
from forksafe_prof._worker.imports import module_globals
from forksafe_prof._worker.integrations.contract import Integration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_is_forked = False  # since arming


def _shell() -> Any:
    return getattr(module_globals("IPython.core.interactiveshell").get("InteractiveShell"), "_instance", None)


def _known_cells() -> Iterator[tuple[str, str, str]]:
    """The file name, name and text of each cell that this process's shell has compiled, if it has one."""
    shell = _shell()
    numbers = getattr(getattr(shell, "compile", None), "_filename_map", {}).copy()
    if not numbers:
        return
    cached = module_globals("linecache")["cache"]
    texts = {file: "".join(cached[file][2]) if file in cached else "" for file in numbers}
    # What a magic such as %%capture runs, or a front end runs silently, has the number of another cell, but
    # is not in the history. At exit there is none any more, and a number that two share is given to neither.
    typed = {_lines_of(text): text for text in getattr(shell.history_manager, "input_hist_parsed", ())}
    claims: dict[int, list[str]] = {}
    for file, number in numbers.items():
        if not typed or _lines_of(texts[file]) in typed:
            claims.setdefault(number, []).append(file)
    others = 0
    for file, number in numbers.items():
        if claims.get(number) == [file]:
            # The cache's lines also end at a form feed, and so are not those that the interpreter counts.
            yield file, f"Cell In[{number}]", typed.get(_lines_of(texts[file]), texts[file])
        else:
            others += 1
            yield file, f"Cell unnumbered-{others}", texts[file]


def _lines_of(text: str) -> tuple[str, ...]:
    return tuple(text.rstrip().splitlines())


class _CellNames(Collector):
    name = "cells"

    def start(self) -> None:
        self._noted: set[tuple[str, str]] = set()
        self.stop()  # now too, since the process may be killed, or still be busy when the export begins

    def stop(self) -> None:
        if _shell():
            # A forked child has a copy of its parent's cells, and perhaps older numbers for them.
            cells.add(self._context.capture.path, self._new_cells(), only_if_first=_is_forked)

    def _new_cells(self) -> Iterator[tuple[str, str, str]]:
        sha256 = module_globals("hashlib").get("sha256")  # a collector must not import, and a shell has it
        for file, name, text in _known_cells():
            if (file, name) not in self._noted:
                self._noted.add((file, name))
                yield file, name, sha256(text.encode("utf-8", "replace")).hexdigest() if sha256 else ""


class IPythonIntegration(Integration):
    collectors = (_CellNames,)

    def identify(self, program: str) -> None:
        global _is_forked
        _is_forked = False

    def cells(self) -> dict[str, str]:
        return {name: text for _, name, text in _known_cells()}

    def reset_in_child(self) -> None:
        global _is_forked
        _is_forked = True
