"""Whom `stacks` and `snapshot` are about."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from forksafe_prof import _procfs
from forksafe_prof._cli import advice
from forksafe_prof._outside.taking import NoMatchError
from forksafe_prof._spool.selection import Selection

_Command = TypeVar("_Command", bound=Callable[..., Any])


def filter_options(command: _Command) -> _Command:
    command = click.option("--role", metavar="GLOB", default="", help="Only roles that match.")(command)
    command = click.option("--job", metavar="JOB", default="", help="Only this job.")(command)
    return click.option(
        "--pid", "pids", metavar="PID", type=click.IntRange(1), multiple=True, help="It and its descendants."
    )(command)


def select(pids: tuple[int, ...], job: str, role: str) -> Selection:
    roots = tuple((pid, found.start_ns if (found := _procfs.stat(pid)) else 0) for pid in pids)
    return Selection(roots, job, role, namespace=_procfs.pid_namespace())


def why_no_match(home: str, selection: Selection, found: NoMatchError) -> str:
    if found.workers:
        return advice.all_excluded("these filters", found.workers, [])
    return advice.no_workers(home, found.sightings)
