"""The options by which `trace`, `ps`, `stacks` and `snapshot` select processes."""

import shlex
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from forksafe_prof._base import procfs
from forksafe_prof._cli import advice, terminal
from forksafe_prof._control.local.capturing import NoMatchError
from forksafe_prof._spool.selection import Selection

_FilteredCommand = TypeVar("_FilteredCommand", bound=Callable[..., Any])


def filter_options(command: _FilteredCommand) -> _FilteredCommand:
    command = click.option("--role", metavar="GLOB", default="", help="Only roles that match.")(command)
    command = click.option("--job", metavar="JOB", default="", help="Only this job.")(command)
    return click.option(
        "--pid", "pids", metavar="PID", type=click.IntRange(1), multiple=True, help="It and its descendants."
    )(command)


def select(pids: Iterable[int], job: str, role: str, slurm_job: str = "") -> Selection:
    # A pid that has ended is kept: its descendants still list it among their ancestors.
    roots = tuple((pid, found.start_ns if (found := procfs.stat(pid)) else 0) for pid in pids)
    return Selection(roots, job, role, namespace=procfs.pid_namespace(), slurm_job=slurm_job)


def why_no_match(directory: str, selection: Selection, found: NoMatchError) -> str:
    python_processes = found.python_processes
    pids = [pid for pid, _ in selection.roots]
    words = [word for pid in pids for word in ("--pid", str(pid))]
    words += [
        *(("--job", selection.job) if selection.job else ()),
        *(("--role", selection.role) if selection.role else ()),
        *(("--slurm-job", selection.slurm_job) if selection.slurm_job else ()),
    ]
    if found.workers and words:
        filters = terminal.printable(shlex.join(words))
        message = advice.all_excluded(
            filters, found.workers, [process for process in python_processes if process.pid in pids]
        )
    else:
        message = advice.no_workers(directory, python_processes, pids)
    return message + "".join(f"\nThere is no process {pid}." for pid in pids if not procfs.stat(pid))
