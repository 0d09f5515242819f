"""This user's Python processes, armed or not, with no help from them."""

import os
import time
from dataclasses import dataclass

import psutil

from forksafe_prof._base import procfs
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._control.daemon.remote import Daemon
from forksafe_prof._native import core

_RECONNECT_NS = SECOND_NS  # a worker finds a new daemon within this
_NEWBORN_NS = 300 * MS_NS


@dataclass
class Sighting:
    pid: int
    ppid: int
    start_ns: int
    command: str
    home: str | None  # its FSPROF_DIR, if it is armed
    is_ours: bool  # armed with the same FSPROF_DIR as this command


def survey(home: str, known: set[int]) -> list[Sighting]:
    """Leaves out `known` pids, and fsprof's own commands and daemons."""
    found = []
    for pid in psutil.pids():
        try:
            if pid in known or pid == os.getpid() or psutil.Process(pid).uids().effective != os.geteuid():
                continue
        except psutil.Error:
            continue
        looks = procfs.Appearance(pid)
        is_tool = looks.home is None and {"fsprof", "forksafe_prof"} & set(
            map(os.path.basename, looks.argv[:4])
        )
        if looks.is_python and not is_tool and (stat := procfs.stat(pid)):
            command = " ".join(looks.argv)
            found.append(
                Sighting(pid, stat.ppid, stat.start_ns, command, looks.home, looks.is_armed_for(home))
            )
    return found


def wait_for_workers(daemon: Daemon, home: str) -> list[Sighting]:
    """Waits until the armed processes have registered, or have had time to. Returns all that have not."""
    status = daemon.status()
    began_ns = core.now_ns() - int(status["age_ns"])
    sightings = survey(home, _registered(status))
    # Workers in a container cannot be seen from here, so a new daemon gets one tick of theirs in any case.
    at_least_ns = began_ns + _NEWBORN_NS
    deadline_ns = max(began_ns + _RECONNECT_NS, core.now_ns() + _NEWBORN_NS)
    while core.now_ns() < at_least_ns or (core.now_ns() < deadline_ns and any(s.is_ours for s in sightings)):
        time.sleep(0.01)
        registered = _registered(daemon.status())
        sightings = [
            s for s in sightings if s.pid not in registered and procfs.is_alive(s.pid, s.start_ns + MS_NS)
        ]
    return sightings


def _registered(status: dict[str, str]) -> set[int]:
    return set(map(int, status["registered"].split()))
