"""The Kineto clients that the daemon knows: PyTorch processes that poll it, and are not armed."""

import json
from dataclasses import dataclass

from forksafe_prof._base import procfs
from forksafe_prof._base.fields import Fields
from forksafe_prof._control.daemon.remote import Daemon, RefusedError
from forksafe_prof._spool.selection import Selection, pack_lineage

ROLE = "kineto client"
SILENT = "it has stopped polling the daemon"


@dataclass
class KinetoClient:
    pid: int
    job: int
    since_ns: int
    is_silent: bool
    is_tracing: bool  # at its last poll
    is_held: bool  # it has fetched an order, and is waiting for that order's start
    fetched_ns: int  # when it fetched its current order; 0 if it has not

    def as_report(self) -> Fields:
        """The same fields as a worker reports to the daemon."""
        found = procfs.stat(self.pid)
        lineage = tuple((pid, self.since_ns) for pid in (self.pid, *procfs.ancestors(self.pid)))
        state = "recording" if self.is_tracing or self.fetched_ns else "armed"
        return {
            "pid": str(self.pid),
            "ppid": str(found.ppid if found else 0),
            "role": ROLE,
            "job": str(self.job),
            "command": " ".join(procfs.ProcessInfo(self.pid).argv),
            "state": "unresponsive" if self.is_silent else state,
            "reason": SILENT if self.is_silent else "",
            "lineage": pack_lineage(lineage),
            "namespace": str(procfs.pid_namespace()),
        }

    def is_selected_by(self, selection: Selection) -> bool:
        return selection.includes_report(self.as_report())


def clients(daemon: Daemon) -> list[KinetoClient]:
    try:
        return [KinetoClient(**entry) for entry in json.loads(daemon.call("kineto-list")["clients"])]
    except RefusedError:
        return []  # it runs without --dynolog


def unarmed_clients(daemon: Daemon, directory: str) -> list[KinetoClient]:
    """The daemon leaves out workers that have registered. This also leaves out those that are about to."""
    return [
        client for client in clients(daemon) if not procfs.ProcessInfo(client.pid).is_armed_for(directory)
    ]


def reports(daemon: Daemon, directory: str) -> list[Fields]:
    return [client.as_report() for client in unarmed_clients(daemon, directory)]
