"""fsprof ps"""

import sys
from typing import Any

import click

from forksafe_prof._base import fsprof_dir
from forksafe_prof._cli import filters, hosts, options, terminal
from forksafe_prof._control.cluster.fleet import Cluster
from forksafe_prof._control.cluster.wire import Message
from forksafe_prof._control.dynolog.capture.listing import reports as kineto_reports
from forksafe_prof._control.local.capturing import NoMatchError
from forksafe_prof._control.local.listing import list_workers

_HEADINGS = ("PID", "ROLE", "JOB", "STATE", "DETAILS")


@click.command("ps")
@filters.filter_options
@hosts.cluster_options
@options.json_option
def command(cluster: Cluster | None, pids: tuple[int, ...], job: str, role: str, as_json: bool) -> None:
    """Show the tree of armed processes."""
    if cluster:
        sys.exit(_list_cluster(cluster, hosts.filters(cluster, pids, job, role), as_json))
    directory, selection = fsprof_dir.locate(), filters.select(pids, job, role)
    try:
        tree = _as_tree(list_workers(directory, selection, others=kineto_reports))
    except NoMatchError as found:
        tree = []
        if not as_json:
            terminal.say(filters.why_no_match(directory, selection, found))
    if as_json:
        terminal.print_json([worker for _, worker in tree], sys.stdout)
    elif tree:
        terminal.print_table(_HEADINGS, [_row(*item) for item in tree], sys.stdout)


def _list_cluster(cluster: Cluster, request: Message, as_json: bool) -> int:
    answers, code = hosts.ask_all(cluster, "ps", request)
    tree = [
        (depth, {"host": host} | worker)
        for host, answer in answers.items()
        for depth, worker in _as_tree(answer["workers"])
    ]
    if as_json:
        terminal.print_json([worker for _, worker in tree], sys.stdout)
    elif tree:
        rows = [(worker["host"], *_row(depth, worker)) for depth, worker in tree]
        terminal.print_table(("HOST", *_HEADINGS), rows, sys.stdout)
    return code


def _as_tree(workers: list[dict[str, Any]]) -> list[tuple[int, dict[str, Any]]]:
    return terminal.as_tree(workers, lambda worker: (worker["pid"], worker["ppid"]))


def _row(depth: int, worker: dict[str, Any]) -> tuple[str, ...]:
    role = "  " * min(depth, 6) + terminal.shorten(worker["role"] or "?", 32)
    details = worker["reason"] or ("" if depth else terminal.shorten(worker["command"], 80))
    return str(worker["pid"]), role, terminal.shorten(worker["job"], 64), worker["state"], details
