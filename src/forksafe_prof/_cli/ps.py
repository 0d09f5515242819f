"""fsprof ps"""

import sys
from typing import Any

import click

from forksafe_prof import _home
from forksafe_prof._cli import advice, options, terminal
from forksafe_prof._daemon.remote import Daemon, ensure_running
from forksafe_prof._outside.survey import wait_for_workers
from forksafe_prof._spool.census import why_silent
from forksafe_prof._units import SECOND_NS


@click.command("ps")
@options.json_option
def command(as_json: bool) -> None:
    """Show the tree of armed processes."""
    home = _home.locate()
    ensure_running(home)
    with Daemon(home) as daemon:
        sightings = wait_for_workers(daemon, home)
        reports = [report for report in daemon.poll(SECOND_NS) if report["state"] != "exited"]
    registered = {int(report["pid"]) for report in reports}
    reports += [
        {"pid": str(s.pid), "ppid": str(s.ppid), "command": s.command, "reason": why_silent(s.pid)}
        for s in sightings
        if s.is_ours and s.pid not in registered
    ]
    workers = sorted(map(_as_data, reports), key=lambda worker: worker["pid"])
    tree = terminal.as_tree(workers, lambda worker: (worker["pid"], worker["ppid"]))
    if as_json:
        terminal.print_json([worker for _, worker in tree], sys.stdout)
    elif tree:
        terminal.print_table(
            ("PID", "ROLE", "JOB", "STATE", "DETAILS"), [_row(*item) for item in tree], sys.stdout
        )
    else:
        terminal.say(advice.no_workers(home, sightings))


def _as_data(report: dict[str, str]) -> dict[str, Any]:
    return {
        "pid": int(report["pid"]),
        "ppid": int(report["ppid"]),
        "role": report.get("role", ""),
        "job": report.get("job", ""),
        "state": report.get("state", "unresponsive"),
        "reason": report.get("reason", ""),
        "command": report.get("command", ""),
    }


def _row(depth: int, worker: dict[str, Any]) -> tuple[str, ...]:
    role = "  " * min(depth, 6) + terminal.shorten(worker["role"] or "?", 32)
    details = worker["reason"] or ("" if depth else terminal.shorten(worker["command"], 80))
    return str(worker["pid"]), role, terminal.shorten(worker["job"], 64), worker["state"], details
