"""This host's armed processes, as `fsprof ps` shows them."""

from collections.abc import Callable
from typing import Any

import psutil

from forksafe_prof._base.fields import Fields
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._control.daemon.remote import Daemon, ensure_running
from forksafe_prof._control.local.discovery import PythonProcess, wait_for_workers
from forksafe_prof._spool.descendants import why_silent


def list_workers(
    directory: str, slurm_job: str = "", others: Callable[[Daemon, str], list[Fields]] | None = None
) -> tuple[list[dict[str, Any]], list[PythonProcess]]:
    """The workers by pid; and the Python processes that the daemon does not know, armed or not."""
    ensure_running(directory)
    with Daemon(directory) as daemon:
        python_processes = wait_for_workers(daemon, directory)
        reports = [report for report in daemon.poll(SECOND_NS) if report["state"] != "exited"]
        reports += others(daemon, directory) if others else []
    registered = {int(report["pid"]) for report in reports}
    if slurm_job:
        reports = [report for report in reports if report.get("slurm_job") == slurm_job]
        python_processes = [process for process in python_processes if slurm_job_of(process.pid) == slurm_job]
    reports += [
        {
            "pid": str(process.pid),
            "ppid": str(process.ppid),
            "command": process.command,
            "reason": why_silent(process.pid),
        }
        for process in python_processes
        if process.is_ours and process.pid not in registered
    ]
    return sorted(map(_as_data, reports), key=lambda worker: worker["pid"]), python_processes


def slurm_job_of(pid: int) -> str:
    """From the environment that it was started with, for a process that cannot be asked."""
    try:
        return psutil.Process(pid).environ().get("SLURM_JOB_ID", "")
    except (psutil.Error, OSError):
        return ""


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
