"""This host's armed processes, as `fsprof ps` shows them."""

from collections.abc import Callable
from typing import Any

from forksafe_prof._base.fields import Fields
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._control.daemon.remote import Daemon, ensure_running
from forksafe_prof._control.local.capturing import NoMatchError
from forksafe_prof._control.local.discovery import reports_from_outside, wait_for_workers
from forksafe_prof._spool.selection import Selection


def list_workers(
    directory: str, selection: Selection, others: Callable[[Daemon, str], list[Fields]] | None = None
) -> list[dict[str, Any]]:
    """The selected workers, by pid. Raises NoMatchError if there is none."""
    ensure_running(directory)
    with Daemon(directory) as daemon:
        python_processes = wait_for_workers(daemon, directory)
        reports = [report for report in daemon.poll(SECOND_NS) if report["state"] != "exited"]
        reports += others(daemon, directory) if others else []
    reports += reports_from_outside(python_processes, reports)
    workers = [_as_data(report) for report in reports if selection.includes_report(report)]
    if not workers:
        raise NoMatchError(reports, python_processes)
    return sorted(workers, key=lambda worker: worker["pid"])


def _as_data(report: Fields) -> dict[str, Any]:
    return {
        "pid": int(report["pid"]),
        "ppid": int(report["ppid"]),
        "role": report.get("role", ""),
        "job": report.get("job", ""),
        "state": report.get("state", "unresponsive"),
        "reason": report.get("reason", ""),
        "command": report.get("command", ""),
    }
