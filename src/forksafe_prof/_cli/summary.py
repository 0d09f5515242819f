"""The end of a capture: the export, and the table that says what became of each process."""

import contextlib
import os
import shlex
from collections import Counter
from typing import IO

from forksafe_prof._base.errors import FsprofError
from forksafe_prof._base.units import format_duration, format_size
from forksafe_prof._cli import terminal, top_finding
from forksafe_prof._export.export import finish, thin_at_end
from forksafe_prof._export.results import ProcessResult, Result, spared_note
from forksafe_prof._report.frames import Function
from forksafe_prof._report.top_functions import ProcessTop, TopFunctions
from forksafe_prof._spool import owner
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.observed import Observed

_MOST_ROWS = 40
_LEAST_PERCENT = 2  # of a core, for a function to be shown
_TROUBLE = ("busy", "unresponsive", "failed")


def exit_code(result: Result) -> int:
    if not result.has_recording():
        return 1
    return 3 if any(process.outcome in _TROUBLE for process in result.processes) else 0


class CaptureSummary:
    """Of one capture. It learns the top functions during the export, and shows them with the result."""

    def __init__(self) -> None:
        self.top_functions = TopFunctions()

    def export(
        self,
        capture: Capture,
        observed: Observed,
        path: str,
        per_process: bool,
        thins: bool = False,
        is_hurried: bool = False,
    ) -> Result:
        """Only the capture's owner `thins`. After a TERM it `is_hurried`, since a KILL may follow."""
        try:
            with terminal.progress_bar() as show:
                show("waiting for workers to save", 0)
                with contextlib.suppress(FileNotFoundError):  # the export says that the spool has gone
                    owner.wait_for_saves(capture, is_hurried)
                if thins:
                    show("thinning", 0)
                    thin_at_end(capture)
                return finish(
                    capture,
                    observed,
                    path,
                    per_process,
                    lambda done, total: show("writing", done / total),
                    listener=self.top_functions,
                )
        except KeyboardInterrupt:
            raise FsprofError(
                f"interrupted. The recording is kept; get it with: fsprof recover {shlex.quote(capture.path)}"
            ) from None

    def as_data(self, result: Result) -> dict[str, object]:
        return {
            "files": result.files,
            "duration_s": result.duration_ns / 1e9,
            "notes": _notes(result),
            "programs": result.programs,
            "processes": [
                process.as_data() | {"file": process.file, "top": self._top_as_data(process)}
                for process in result.processes
            ],
        }

    def show(self, result: Result, as_json: bool, file: IO[str]) -> None:
        if as_json:
            finding = top_finding.find(result.files).finding if result.has_recording() else None
            terminal.print_json(self.as_data(result) | {"top_finding": finding}, file)
        else:
            self._show_processes(result.processes, file)
            _show_notes_and_files(result, file)

    def row(self, depth: int, process: ProcessResult) -> tuple[str, ...]:
        role = terminal.shorten(process.role or process.command, 32)
        details = "; ".join(filter(None, (self._top_as_text(process), *process.reasons)))
        return str(process.os_pid), "  " * min(depth, 6) + role, process.outcome, details

    def _show_processes(self, processes: list[ProcessResult], file: IO[str]) -> None:
        def importance(process: ProcessResult) -> tuple[bool, int]:
            return process.outcome in _TROUBLE, sum(
                top.time.all_cpu_ns for top in self._top_of(process).busiest
            )

        ranked = sorted(processes, key=importance, reverse=True)
        shown = set(map(id, ranked[:_MOST_ROWS]))
        tree = terminal.as_tree(processes, lambda process: (process.pid, process.ppid))
        if rows := [self.row(depth, process) for depth, process in tree if id(process) in shown]:
            terminal.print_table(("PID", "ROLE", "OUTCOME", "TOP FUNCTIONS (% of a core)"), rows, file)
        if hidden := Counter(process.outcome for process in ranked[_MOST_ROWS:]):
            counts = ", ".join(f"{count} {outcome}" for outcome, count in hidden.items())
            terminal.write_line(f"... and {counts}; the trace and --json list them all", file)

    def _top_of(self, process: ProcessResult) -> ProcessTop:
        """One that recorded nothing can have the pid of one that did, as after an exec."""
        found = self.top_functions.by_pid.get(process.pid)
        return found if found and process.recorded_ns else ProcessTop()

    def _top_as_data(self, process: ProcessResult) -> list[dict[str, object]]:
        return [
            function._asdict()
            | {
                "sampled_s": time.wall_ns / 1e9,
                "running_s": time.cpu_ns / 1e9,
                "native_running_s": time.native_ns / 1e9,
                "hot_place": hot_place._asdict() if hot_place else None,
            }
            for function, time, hot_place in self._top_of(process).busiest
        ]

    def _top_as_text(self, process: ProcessResult) -> str:
        busiest, usual_place = self._top_of(process)
        start_ns, end_ns = process.recorded_ns or (0, 0)
        parts = [
            f"{terminal.shorten(function.name, 40)} {_of_a_core(percent)}{_where(function, hot_place)}"
            for function, time, hot_place in busiest
            if (percent := 100 * time.all_cpu_ns / max(end_ns - start_ns, 1)) >= _LEAST_PERCENT
        ]
        if usual_place and not parts:
            return f"waiting in {terminal.shorten(usual_place.name, 40)}"
        return ", ".join(parts)


def _of_a_core(percent: float) -> str:
    """Several threads, or the native ones that work for one, can use more than a core."""
    return f"{min(percent, 100):.0f}%" if percent < 105 else f"{percent / 100:.1f} cores"


def _where(function: Function, hot_place: Function | None) -> str:
    if not hot_place:
        return ""
    if hot_place[:2] == function[:2]:
        return f" (line {hot_place.line})"
    return f" (under {terminal.shorten(hot_place.name, 40)}, line {hot_place.line})"


def _notes(result: Result) -> list[str]:
    # Kineto's clients may have recorded where no worker did, and then the file is written after all.
    return result.notes + ([spared_note(result.spared)] if result.spared and not result.files else [])


def _show_notes_and_files(result: Result, file: IO[str]) -> None:
    if programs := Counter(program["name"] for program in result.programs):
        counts = ", ".join(
            f"{terminal.shorten(name, 32)} ({count})" for name, count in programs.most_common(8)
        )
        terminal.write_line(f"Other programs that they ran: {counts}", file)
    for note in _notes(result):
        terminal.write_line(f"Note: {note}.", file)
    show_files(result.files, result.duration_ns, result.has_recording(), file)


def show_files(files: list[str], duration_ns: int, has_recording: bool, file: IO[str]) -> None:
    if not files:
        return
    written = files[0] + (f" and {len(files) - 1} more" if files[1:] else "")
    if has_recording:
        size = format_size(sum(map(os.path.getsize, files)))
        terminal.write_line(f"Wrote {written} ({format_duration(duration_ns)}, {size})", file)
        top_finding.show(files, file)
    else:
        terminal.write_line(f"Nothing was recorded, so there are no events in {written}", file)
