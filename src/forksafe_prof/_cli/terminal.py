"""Everything that reaches the terminal. Text from a job stays text: no escape codes and no markup."""

import contextlib
import json
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TypeVar

_Item = TypeVar("_Item")
_NARROWEST = 40
_PIPED_WIDTH = 10_000  # so that piped output is never wrapped, and grep sees whole rows


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def write_line(text: str, file: IO[str]) -> None:
    encoding = getattr(file, "encoding", None) or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def paragraph(text: str, first: str, file: IO[str]) -> None:
    """Wrapped for a terminal. What is piped is for grep."""
    width = max(shutil.get_terminal_size().columns - 1, _NARROWEST) if file.isatty() else sys.maxsize
    for line in textwrap.wrap(
        printable(text), width, initial_indent=first, subsequent_indent=" " * len(first)
    ):
        write_line(line, file)


def say(message: str) -> None:
    """Our own words, on stderr. Lines after the first are indented."""
    first, *rest = message.split("\n")
    write_line(f"fsprof: {first}", sys.stderr)
    for line in rest:
        write_line(f"  {line}", sys.stderr)


def print_json(data: object, file: IO[str]) -> None:
    print(json.dumps(data, indent=2), file=file, flush=True)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]], file: IO[str]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(file=file, width=None if file.isatty() else _PIPED_WIDTH)
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading != headings[-1])
    encoding = console.encoding
    for row in rows:
        table.add_row(
            *(Text(printable(cell).encode(encoding, "backslashreplace").decode(encoding)) for cell in row)
        )
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), file=file, flush=True)


def as_tree(items: Sequence[_Item], ids: Callable[[_Item], tuple[int, int]]) -> list[tuple[int, _Item]]:
    """Each item after its parent, with its depth. `ids` gives an item's pid and its parent's."""
    pids = {ids(item)[0] for item in items}
    children: dict[int | None, list[int]] = {}
    for index, item in enumerate(items):
        pid, ppid = ids(item)
        children.setdefault(ppid if ppid in pids and ppid != pid else None, []).append(index)
    ordered: dict[int, int] = {}
    # Start from the roots, and then from every item: reused pids can form a loop that no root leads to.
    pending = [(index, 0) for index in reversed([*children.get(None, []), *range(len(items))])]
    while pending:
        index, depth = pending.pop()
        if index not in ordered:
            ordered[index] = depth
            pending += [(child, depth + 1) for child in reversed(children.get(ids(items[index])[0], []))]
    return [(depth, items[index]) for index, depth in ordered.items()]


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yields a function that shows a label and a fraction. It shows nothing unless stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda label, fraction: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (BarColumn(bar_width=24), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("", total=1)
        yield lambda label, fraction: progress.update(task, description=label, completed=fraction)
