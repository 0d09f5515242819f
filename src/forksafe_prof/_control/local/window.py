"""The stretch of time in which running workers record, as the command that owns the capture follows it.

The daemon makes workers join sooner, and tells us of those that do not answer. A capture works without it.
"""

import time
from collections.abc import Callable

from forksafe_prof._base import procfs
from forksafe_prof._base.fields import Fields
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._control.daemon.remote import Daemon, DaemonError, listening_pid
from forksafe_prof._control.local.discovery import PythonProcess, slurm_job_of
from forksafe_prof._control.local.resources import ResourceMonitor
from forksafe_prof._native import core
from forksafe_prof._spool import layout, owner
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.descendants import why_silent
from forksafe_prof._spool.observed import Observed

_ANSWER_NS = 200 * MS_NS  # one that answers later still joins, and is listed as late
_DAEMON_GRACE_NS = 150 * MS_NS
_ROLE_WAIT_NS = 5 * SECOND_NS
_TICK_NS = 50 * MS_NS
_SHOWN = ("worker", "pid", "ppid", "role", "job", "command", "outcome", "reason")


class Window:
    def __init__(
        self,
        directory: str,
        daemon: Daemon,
        capture: Capture,
        unregistered: list[PythonProcess],
        warn: Callable[[str], None],
    ) -> None:
        self._directory = directory
        self._daemon = daemon
        self._capture = capture
        self._unregistered = unregistered
        self._reports: dict[str, Fields] = {}
        self._answered_last: set[str] = set()
        self.monitor = ResourceMonitor(capture, warn)
        self._opening = daemon.begin_poll(capture.id, _ANSWER_NS)

    @property
    def everyone(self) -> list[Fields]:
        return list(self._reports.values())

    def has_matches(self) -> bool:
        """Waits for the first answers."""
        try:
            self._collect(self._opening, SECOND_NS)
        except DaemonError:
            return True  # we cannot tell, and workers find the capture without the daemon
        if self._matched_pids() or any(
            entry["outcome"] == "unresponsive" for entry in self._unregistered_entries()
        ):
            return True
        # Workers in a role come and go, as a DataLoader's do between epochs.
        deadline_ns = core.now_ns() + (_ROLE_WAIT_NS if self._capture.selection.role and self._reports else 0)
        while not self._capture.has_participants():
            if core.now_ns() >= min(deadline_ns, self._capture.control.end_ns()):
                return False
            time.sleep(0.02)
        return True

    def wait(self, is_done: Callable[[], bool], on_tick: Callable[[], None]) -> None:
        while not self._capture.has_ended() and not is_done():
            wake_ns = self.monitor.watch()
            on_tick()
            tick_ns = min(core.now_ns() + _TICK_NS, self._capture.control.end_ns())
            while wake_ns < tick_ns and core.now_ns() < tick_ns:
                _sleep_until(wake_ns)
                wake_ns = self.monitor.watch()
            _sleep_until(tick_ns)

    def close(self) -> Observed:
        self._capture.control.stop(layout.STOP_OWNER)
        self.monitor.settle()
        observed = Observed()
        observed.names_exits = True
        observed.programs = self.monitor.programs.all()
        try:
            observed.note_survivors(self._capture)
            if listening_pid(self._directory) is not None:
                self._collect(
                    self._daemon.begin_poll(self._capture.id, _ANSWER_NS), _ANSWER_NS + _DAEMON_GRACE_NS
                )
                observed.alive |= self._answered_last
        except (DaemonError, FileNotFoundError):
            pass  # all that is lost is the list of workers that never joined
        finally:
            # Only after the last poll: workers cannot report on a capture that has been withdrawn.
            owner.end(self._capture)
        matched = [report for report in self._reports.values() if report["outcome"]]
        observed.processes = [
            _if_it_left_nothing(report) for report in matched
        ] + self._unregistered_entries()
        return observed

    def _collect(self, request: str, timeout_ns: int) -> None:
        reports = {r.get("worker") or r["pid"]: r for r in self._daemon.end_poll(request, timeout_ns)}
        self._answered_last = {key for key, r in reports.items() if r["state"] in ("armed", "recording")}
        for key, report in reports.items():
            # A worker that answers only after the window has no outcome for it. Keep the earlier report.
            if report["outcome"] or key not in self._reports:
                self._reports[key] = report
            self.monitor.visible_pids[key] = int(report["pid"])

    def _unregistered_entries(self) -> list[Fields]:
        """Python processes in the selected families that the daemon does not know."""
        selection, now_ns = self._capture.selection, core.now_ns()
        registered = {int(report["pid"]) for report in self._reports.values()}
        entries = []
        for process in self._unregistered:
            lineage = tuple((pid, now_ns) for pid in (process.pid, *procfs.ancestors(process.pid)))
            if process.pid in registered or not selection.includes_family(lineage, selection.namespace):
                continue
            if selection.slurm_job and slurm_job_of(process.pid) != selection.slurm_job:
                continue
            entry = {"pid": str(process.pid), "ppid": str(process.ppid), "command": process.command}
            if process.is_ours and (selection.job or selection.role):
                reason = f"the filter could not be checked, because {why_silent(process.pid)}"
                entries.append(entry | {"outcome": "skipped", "reason": reason})
            elif process.is_ours:
                entries.append(
                    _if_it_left_nothing(
                        entry | {"outcome": "unresponsive", "reason": why_silent(process.pid)}
                    )
                )
            elif selection.roots or self._matched_pids().intersection(pid for pid, _ in lineage):
                reason = (
                    f"it is armed with another FSPROF_DIR, {process.directory}"
                    if process.directory
                    else "it is not armed"
                )
                entries.append(entry | {"outcome": "skipped", "reason": reason})
        return entries

    def _matched_pids(self) -> set[int]:
        return {int(report["pid"]) for report in self._reports.values() if report["outcome"]}


def _sleep_until(due_ns: int) -> None:
    time.sleep(max(due_ns - core.now_ns(), 0) / SECOND_NS)


def _if_it_left_nothing(report: Fields) -> Fields:
    """The entry for a matched worker that the export uses if the spool has no records of it."""
    entry = {name: report[name] for name in _SHOWN if name in report}
    if entry["outcome"] in ("traced", "unresponsive") and not procfs.is_alive(
        int(entry["pid"]), core.now_ns()
    ):
        return entry | {"outcome": "exited", "reason": "it ended before it could record"}
    if entry["outcome"] == "traced":
        return entry | {"outcome": "failed", "reason": "it joined, but the spool has none of its records"}
    return entry
