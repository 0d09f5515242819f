"""The end of a capture: the export, and the table that says what became of each process."""

import contextlib
import os
import shlex
from collections import Counter
from typing import IO

from forksafe_prof._base.errors import FsprofError
from forksafe_prof._base.units import format_duration, format_size
from forksafe_prof._cli import terminal, top_finding
from forksafe_prof._export.export import finish
from forksafe_prof._export.results import ProcessResult, Result
from forksafe_prof._spool import owner
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.observed import Observed

_MOST_ROWS = 40
_TROUBLE = ("busy", "unresponsive", "failed")


def export(capture: Capture, observed: Observed, path: str, per_process: bool) -> Result:
    try:
        with terminal.progress_bar() as show:
            show("waiting for workers to save", 0)
            with contextlib.suppress(FileNotFoundError):  # the export says that the spool has gone
                owner.wait_for_saves(capture)
            return finish(
                capture, observed, path, per_process, lambda done, total: show("writing", done / total)
            )
    except KeyboardInterrupt:
        raise FsprofError(
            f"interrupted. The recording is kept; get it with: fsprof recover {shlex.quote(capture.path)}"
        ) from None


def exit_code(result: Result) -> int:
    if not any(process.recorded_ns for process in result.processes):
        return 1
    return 3 if any(process.outcome in _TROUBLE for process in result.processes) else 0


def as_data(result: Result) -> dict[str, object]:
    return {
        "files": result.files,
        "duration_s": result.duration_ns / 1e9,
        "notes": result.notes,
        "programs": result.programs,
        "processes": [
            process.as_data() | {"file": process.file, "top": _top_as_data(process)}
            for process in result.processes
        ],
    }


def _top_as_data(process: ProcessResult) -> list[dict[str, object]]:
    return [
        share.function._asdict() | {"sampled_s": share.sampled_ns / 1e9, "running_s": share.running_ns / 1e9}
        for share in process.top
    ]


def show(result: Result, as_json: bool, file: IO[str]) -> None:
    if as_json:
        finding = top_finding.find(result.files).finding
        return terminal.print_json(as_data(result) | {"top_finding": finding}, file)
    tree = terminal.as_tree(result.processes, lambda process: (process.pid, process.ppid))
    # With too many to read, those in trouble are shown first, and then those that did most.
    ranked = sorted(
        result.processes, key=lambda p: (p.outcome not in _TROUBLE, -sum(s.running_ns for s in p.top))
    )
    shown = set(map(id, ranked[:_MOST_ROWS]))
    rows = [row(depth, process) for depth, process in tree if id(process) in shown]
    if rows:
        terminal.print_table(("PID", "ROLE", "OUTCOME", "TOP FUNCTIONS (% of a core)"), rows, file)
    if hidden := Counter(process.outcome for process in ranked[_MOST_ROWS:]):
        counts = ", ".join(f"{count} {outcome}" for outcome, count in hidden.items())
        terminal.write_line(f"... and {counts}; the trace and --json list them all", file)
    if programs := Counter(program["name"] for program in result.programs):
        counts = ", ".join(
            f"{terminal.shorten(name, 32)} ({count})" for name, count in programs.most_common(8)
        )
        terminal.write_line(f"Other programs that they ran: {counts}", file)
    for note in result.notes:
        terminal.write_line(f"Note: {note}.", file)
    if result.files:
        size = format_size(sum(os.path.getsize(path) for path in result.files))
        others = f" and {len(result.files) - 1} more" if len(result.files) > 1 else ""
        terminal.write_line(
            f"Wrote {result.files[0]}{others} ({format_duration(result.duration_ns)}, {size})", file
        )
        top_finding.show(result.files, file)
    return None


def row(depth: int, process: ProcessResult) -> tuple[str, ...]:
    role = terminal.shorten(process.role or process.command, 32)
    details = "; ".join(filter(None, (_top_functions(process), *process.reasons)))
    return str(process.os_pid), "  " * min(depth, 6) + role, process.outcome, details


def _top_functions(process: ProcessResult) -> str:
    if not process.top or not process.recorded_ns:
        return ""
    elapsed_ns = max(process.recorded_ns[1] - process.recorded_ns[0], 1)
    shares = [(terminal.shorten(s.function.name, 40), 100 * s.running_ns / elapsed_ns) for s in process.top]
    parts = [f"{name} {percent:.0f}%" for name, percent in shares if percent >= 2]
    if process.usual_place and not parts:
        return f"waiting in {terminal.shorten(process.usual_place.name, 40)}"
    return ", ".join(parts)
