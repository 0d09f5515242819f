"""fsprof report"""

import os
import shutil
import sys
import textwrap
from collections.abc import Callable
from typing import IO, Any

import click

from forksafe_prof._base.errors import FsprofError, UsageError, describe
from forksafe_prof._base.units import format_size
from forksafe_prof._cli import options, terminal
from forksafe_prof._cli.progress import analysis_progress
from forksafe_prof._formats.reading import open_trace
from forksafe_prof._formats.writing import replacing
from forksafe_prof._report.findings.finding import counted, duration, percent
from forksafe_prof._report.frames import Function
from forksafe_prof._report.loading import open_job
from forksafe_prof._report.model import Job
from forksafe_prof._report.page import make_page
from forksafe_prof._report.report import Report, make_report
from forksafe_prof._report.stack_files import Write, write_collapsed, write_speedscope

_NARROWEST = 40
_MOST_GPUS = 8
_WRITERS: dict[str, Callable[[Job, Write], object]] = {
    "html": lambda job, write: write(make_page(job)),
    "speedscope": write_speedscope,
    "collapsed": write_collapsed,
}


@click.command("report")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--top", metavar="N", type=click.IntRange(1, 1000), default=5, help="Rows a table.  [default: 5]"
)
@click.option("--html", metavar="OUT", help="Also write a self-contained page.")
@click.option("--speedscope", metavar="OUT", help="Also write the stacks for speedscope.")
@click.option("--collapsed", metavar="OUT", help="Also write the stacks as lines for flamegraph.pl.")
@options.json_option
def command(files: tuple[str, ...], top: int, as_json: bool, **outputs: str | None) -> None:
    """Say where the time went: findings first, then tables by role.

    Reads our traces and Kineto's. Several files are taken as parts of one job.
    """
    wanted = {kind: path for kind, path in outputs.items() if path is not None}
    _check_outputs(files, wanted)
    with analysis_progress() as progress, open_job(files, progress) as job:
        report = make_report(job, top)
        for kind, path in wanted.items():
            try:
                with replacing(path) as write:
                    _WRITERS[kind](job, write)
            except OSError as error:
                raise FsprofError(f"cannot write {path}: {describe(error)}") from None
    if as_json:
        terminal.print_json(report, sys.stdout)
    else:
        _show(report, sys.stdout)
    for path in wanted.values():
        terminal.say(f"wrote {path} ({format_size(os.path.getsize(path))})")


def _check_outputs(files: tuple[str, ...], wanted: dict[str, str]) -> None:
    """Before a long read, and before a slip of the hand replaces a trace."""
    taken = {os.path.realpath(file): "it is the trace" for file in files}
    for kind, path in wanted.items():
        target = os.path.realpath(path)
        problem = taken.get(target)
        if os.path.exists(target) and not os.path.isfile(target):
            problem = "it exists and is not a regular file"
        elif not os.path.isdir(folder := os.path.dirname(target)):
            problem = f"the folder {folder} does not exist"
        elif not os.access(target if os.path.exists(target) else folder, os.W_OK):
            problem = "it is read-only"
        elif not problem and _is_a_trace(target):
            problem = f"it holds a trace. --{kind} takes the name of the file to write"
        if problem:
            raise UsageError(f"cannot write {path!r}: {problem}")
        taken[target] = f"--{kind} writes it"


def _is_a_trace(path: str) -> bool:
    try:
        with open_trace(path):
            return True
    except FsprofError:
        return False


def _seconds(seconds: float) -> str:
    return duration(seconds * 1e9)


def _paragraph(text: str, first: str, file: IO[str]) -> None:
    """Wrapped for a terminal. What is piped is for grep."""
    width = max(shutil.get_terminal_size().columns - 1, _NARROWEST) if file.isatty() else sys.maxsize
    text, indent = terminal.printable(text), " " * len(first)
    for line in textwrap.wrap(text, width, initial_indent=first, subsequent_indent=indent):
        terminal.write_line(line, file)


def _show(report: Report, file: IO[str]) -> None:
    files, hosts = report["files"], report["hosts"]
    name = files[0] if len(files) == 1 else counted(len(files), "file")
    where = f" on {len(hosts)} hosts" if len(hosts) > 1 else ""
    processes = counted(report["processes"], "process", "processes")
    terminal.write_line(f"{name}: {_seconds(report['duration_s'])}, {processes}{where}", file)
    for number, finding in enumerate(report["findings"], 1):
        cost = f" [costs {_seconds(finding['cost_s'])}]" if finding["cost_s"] else ""
        terminal.write_line("", file)
        _paragraph(finding["title"] + cost, f"{number}. ", file)
        for line in finding["evidence"]:
            _paragraph(line, "   - ", file)
        _paragraph(finding["advice"], "   Try: ", file)
    if not report["findings"]:
        terminal.write_line("", file)
        _paragraph("No findings. The tables say where the time went.", "", file)
    for role in report["roles"]:
        _show_role(role, file)
    for gpu in sorted(report["gpus"], key=lambda gpu: -gpu["idle_s"])[:_MOST_GPUS]:
        whose = f" of {gpu['role']}" if gpu["role"] else ""
        idle = percent(gpu["idle_s"] / (gpu["time_s"] or 1))
        terminal.write_line("", file)
        terminal.write_line(f"== {gpu['device']}{whose}: idle {idle} of {_seconds(gpu['time_s'])}", file)
        _show_totals(gpu["kernels"], "KERNEL OR COPY", file)
    more = len(report["gpus"]) - _MOST_GPUS
    for note in report["notes"] + [f"--json lists {counted(more, 'more GPU')}."] * (more > 0):
        terminal.write_line("", file)
        _paragraph(note, "Note: ", file)


def _show_role(role: dict[str, Any], file: IO[str]) -> None:
    whole_s, steps = role["time_s"] or 1, role["steps"]
    heading = f"== {terminal.shorten(role['role'], 60)}: {counted(len(role['pids']), 'process', 'processes')}"
    terminal.write_line("", file)
    if steps:
        lengths = f"{_seconds(steps['mean_s'])} (longest {_seconds(steps['longest_s'])})"
        terminal.write_line(f"{heading}, {counted(steps['count'], 'whole step')} of {lengths}", file)
        parts = (f"{part['name']} {percent(part['time_s'] / whole_s)}" for part in steps["split"])
        _paragraph(", ".join(parts), "Step split: ", file)
    else:
        terminal.write_line(f"{heading}, {_seconds(role['time_s'])} in all", file)
    for kind in ("self", "total"):
        rows = []
        for row in role[f"by_{kind}"]:
            running_s, waiting_s = row[kind]["running_s"], row[kind]["waiting_s"]
            name = str(Function(terminal.shorten(row["name"], 80), row["file"], row["line"]))
            share = percent((running_s + waiting_s) / whole_s)
            rows.append((f"{share:>5}", f"{_seconds(running_s):>8}", f"{_seconds(waiting_s):>8}", name))
        if rows:
            terminal.print_table((f"{kind.upper():>5}", " RUNNING", " WAITING", "FUNCTION"), rows, file)
    _show_totals(role["spans"], "SPAN", file)


def _show_totals(totals: list[dict[str, Any]], heading: str, file: IO[str]) -> None:
    rows = [
        (
            f"{row['count']:>5}",
            f"{_seconds(row['time_s']):>8}",
            f"{_seconds(row['time_s'] / row['count']):>8}",
            terminal.shorten(row["name"], 80),
        )
        for row in totals
    ]
    if rows:
        terminal.print_table(("COUNT", "  IN ALL", "    MEAN", heading), rows, file)
