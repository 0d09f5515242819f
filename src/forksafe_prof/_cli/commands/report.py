"""fsprof report"""

import os
import sys
from collections.abc import Callable
from functools import partial

import click

from forksafe_prof._base.errors import FsprofError, UsageError, describe
from forksafe_prof._base.file_start import may_be_trace, read_start
from forksafe_prof._base.units import format_size
from forksafe_prof._cli import options, terminal
from forksafe_prof._cli.progress import analysis_progress
from forksafe_prof._cli.report_text import show_report
from forksafe_prof._cli.stretch_options import stretch_options
from forksafe_prof._formats import collapsed, speedscope, temporaries
from forksafe_prof._formats.free_space import Margin
from forksafe_prof._formats.writing import replacing
from forksafe_prof._report.loading import open_job
from forksafe_prof._report.model import Job
from forksafe_prof._report.page import is_page, make_page
from forksafe_prof._report.report import make_report
from forksafe_prof._report.stack_files import Write, write_collapsed, write_speedscope
from forksafe_prof._report.stretch import Wanted, select

# How each option knows, from the start of a file, one that it may replace.
_IS_OF_KIND = {"html": is_page, "speedscope": speedscope.recognises, "collapsed": collapsed.recognises}


@click.command("report")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=options.FILE)
@click.option(
    "--top", metavar="N", type=click.IntRange(1, 1000), default=5, help="Rows a table.  [default: 5]"
)
@click.option("--html", metavar="OUT", type=options.FILE, help="Also write a self-contained page.")
@click.option("--speedscope", metavar="OUT", type=options.FILE, help="Also write the stacks for speedscope.")
@click.option(
    "--collapsed", metavar="OUT", type=options.FILE, help="Also write the stacks as lines for flamegraph.pl."
)
@stretch_options
@options.no_source_option
@options.json_option
def command(
    files: tuple[str, ...], top: int, stretch: Wanted, no_source: bool, as_json: bool, **outputs: str | None
) -> None:
    """Say where the time went: findings first, then tables by role.

    Reads our traces and Kineto's. Several files are taken as parts of one job.
    """
    wanted = {kind: path for kind, path in outputs.items() if path is not None}
    _check_outputs(files, wanted)
    if wanted:
        temporaries.prepare()
    writers: dict[str, Callable[[Job, Write], object]] = {
        "html": lambda job, write: write(make_page(job, with_source=not no_source, report=report)),
        "speedscope": write_speedscope,
        "collapsed": write_collapsed,
    }
    with analysis_progress() as progress, open_job(files, progress) as whole:
        job = select(whole, stretch)
        report = make_report(job, top, with_source=not no_source)
        for kind, path in wanted.items():
            try:
                with replacing(path, partial(_check_replaceable, kind), Margin()) as write:
                    writers[kind](job, write)
            except OSError as error:
                raise FsprofError(f"cannot write {path}: {describe(error)}") from None
    if as_json:
        terminal.print_json(report, sys.stdout)
    else:
        show_report(report, sys.stdout)
    for path in wanted.values():
        terminal.say(f"wrote {path} ({format_size(os.path.getsize(path))})")


def _check_outputs(files: tuple[str, ...], wanted: dict[str, str]) -> None:
    """Before a long read, and before a slip of the hand replaces another file."""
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
        elif not problem:
            try:
                _check_replaceable(kind, target)
            except OSError as error:
                problem = describe(error)
        if problem:
            raise UsageError(f"cannot write {path!r}: {problem}")
        taken[target] = f"--{kind} writes it"


def _check_replaceable(kind: str, path: str) -> None:
    start = read_start(path)
    if start and may_be_trace(start):
        raise FileExistsError(f"it holds a trace. --{kind} takes the name of the file to write")
    if start and not _IS_OF_KIND[kind](start):
        raise FileExistsError(f"it exists and is not a file that --{kind} wrote")
