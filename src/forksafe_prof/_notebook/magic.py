"""`%%fsprof`: traces a cell, and displays the report.

An ordinary cell magic gets the body as text and runs it itself, which loses top-level await and changes
tracebacks and line numbers. So the magic's line is rewritten as a statement that starts the trace, IPython
runs the body below it as it runs any cell, and the event that follows the cell ends the trace.
"""

import argparse
import ast
import os
import shlex
import sys
import threading
import traceback
from collections.abc import Callable
from itertools import count, takewhile
from types import FrameType
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from forksafe_prof._base.errors import FsprofError
from forksafe_prof._base.output import check_replaceable, has_content, split_ending
from forksafe_prof._base.settings import CAPTURE_OPTIONS, OPTIONS, is_switched_off

_CALL = "get_ipython().run_cell_magic('fsprof', "  # how IPython itself rewrites the cell
_BODY_FOLLOWS = "# below"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%%fsprof: {message}; `%%fsprof?` lists the options")


def _make_parser() -> _Parser:
    parser = _Parser(
        prog="%%fsprof",
        description="Trace this cell and the processes that it starts, and show where the time went.",
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument(
        "-o",
        "--output",
        dest="path",
        metavar="FILE",
        help="The trace file, ending in .json, .json.gz or .pftrace.  [default: fsprof-<date>-<time>.json]",
    )
    for option in map(OPTIONS.__getitem__, CAPTURE_OPTIONS):
        flag, _, negation = option.flag.partition("/")
        switch = argparse.BooleanOptionalAction if negation else "store_true"
        kind: dict[str, Any] = {"metavar": option.metavar} if option.metavar else {"action": switch}
        text = option.help.format(default=option.default)
        parser.add_argument(flag, dest=option.name, default=None, help=text, **kind)
    return parser


class _Magic:
    def __init__(self, shell: Any, make_trace: Callable[..., Any]) -> None:
        self._shell, self._make_trace = shell, make_trace
        self._parser = _make_parser()
        self._cell: _TracedCell | None = None
        self.__doc__ = self._parser.format_help()

    def rewrite(self, lines: list[str]) -> list[str]:
        """The first of the transformers that run after IPython's own."""
        if len(lines) != 1 or not lines[0].startswith(_CALL):
            return lines
        try:
            options, body = ast.literal_eval(f"({lines[0].removeprefix(_CALL)}")
        except (SyntaxError, ValueError):  # a call that the user wrote, with variables in it
            return lines
        if not body.strip():
            return lines
        code = self._shell.input_transformer_manager.transform_cell(body)
        if len(code.splitlines()) == 1:  # as for any cell of one line, `pwd` means `%pwd`
            code = self._shell.prefilter_manager.prefilter_lines(code) + "\n"
        blank = ["\n" for _ in takewhile(str.isspace, body.splitlines(keepends=True))]  # IPython drops them
        return [f"{_CALL}{options!r}, {_BODY_FOLLOWS!r})\n", *blank, *code.splitlines(keepends=True)]

    def __call__(self, line: str, cell: str) -> None:
        if cell != _BODY_FOLLOWS:  # called by name, as in a notebook that was exported as a script
            if cell.strip():
                self._shell.run_cell(f"%%fsprof {line}\n{cell}").raise_error()
            return
        if self._cell and self._cell.is_running:
            raise UsageError("%%fsprof: another %%fsprof cell is still running")
        try:
            options = vars(self._parser.parse_args(shlex.split(line, comments=True)))
            if options["path"]:
                options["path"] = os.path.expanduser(options["path"])
            trace = self._make_trace(**options)
        except (FsprofError, ValueError) as error:
            raise UsageError(f"%%fsprof: {error}") from None
        self._cell = _TracedCell(self._shell, trace)


class _TracedCell:
    def __init__(self, shell: Any, trace: Any) -> None:
        self._shell, self._trace = shell, trace
        self._pid, self._thread = os.getpid(), threading.get_ident()
        runners = (frame for frame in self._stack() if frame.f_code.co_name == "run_cell_async")
        self._runner = next(runners, None)
        self.is_running = True
        shell.events.register("post_execute", self._end)  # first, since an interrupt can come at any point
        trace.__enter__()

    def _stack(self) -> list[FrameType]:
        innermost = sys._current_frames().get(self._thread)
        return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []

    def _end(self) -> None:
        # The event also follows a cell that this one runs, and comes in a child that it has forked.
        if self._runner in self._stack() or os.getpid() != self._pid:
            return
        self._shell.events.unregister("post_execute", self._end)
        self.is_running, self._runner = False, None
        try:
            try:
                moved = _make_room(self._trace)
            finally:
                self._trace.__exit__()
        except KeyboardInterrupt:
            print("Interrupted while writing the trace; try `fsprof recover` once the kernel has ended")
            return
        display(self._trace)
        if moved:
            print(f"The trace that was there before is now {moved}")


def _make_room(trace: Any) -> str | None:
    """Renames an earlier trace at its path, and returns the new name: it is the one to compare with."""
    if trace.error or is_switched_off() or not has_content(trace.path):
        return None
    stem, ending = split_ending(trace.path)
    free = next(name for copy in count(1) if not os.path.lexists(name := f"{stem}.{copy}{ending}"))
    try:
        check_replaceable(target := os.path.realpath(trace.path))
        os.rename(target, free)
    except OSError:  # that file stays as it is, and the display says where the new trace went
        trace.path = free
        return None
    return free


def load(shell: Any, make_trace: Callable[..., Any]) -> None:
    """`make_trace` is the public `trace`, which is a stand-in where the C module cannot be had."""
    if loaded := shell.magics_manager.magics["cell"].get("fsprof"):  # %reload_ext
        shell.input_transformers_post.remove(loaded.rewrite)
    magic = _Magic(shell, make_trace)
    shell.register_magic_function(magic, "cell", "fsprof")
    shell.input_transformers_post.insert(0, magic.rewrite)
