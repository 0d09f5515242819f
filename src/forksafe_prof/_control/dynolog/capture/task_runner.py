"""In a child of the daemon: takes the capture that `dyno` asked for, and writes a file for each process."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import NamedTuple

from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.units import NEVER_NS
from forksafe_prof._control.daemon.remote import Daemon
from forksafe_prof._control.dynolog.capture import listing
from forksafe_prof._control.dynolog.capture.orders import ClientResult, ordering
from forksafe_prof._control.dynolog.capture.staging import staging
from forksafe_prof._control.dynolog.protocol import config, paths, translation
from forksafe_prof._control.dynolog.server.tasks import CaptureTask
from forksafe_prof._control.local.capturing import Request, take_capture
from forksafe_prof._export.export import finish, thin_at_end
from forksafe_prof._export.rank_files import ranks_among
from forksafe_prof._spool import owner
from forksafe_prof._spool.selection import Selection


def run_from_stdin(directory: str, log: Callable[[str], None]) -> None:
    """The whole life of a child that `TaskProcesses` starts. It prints each pid that it is done with."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))
    task = CaptureTask.from_json(sys.stdin.read())

    def release(pid: int) -> None:
        with contextlib.suppress(OSError):  # the daemon has gone
            os.write(1, b"%d\n" % pid)

    TaskRunner(directory, task, lambda: bool(signals) or os.getppid() != task.daemon, release, log).run()


class _ProcessFile(NamedTuple):
    pid: int
    ppid: int
    outcome: str
    reason: str
    file: str | None
    is_rank: bool


def _client_file(client: ClientResult) -> _ProcessFile:
    return _ProcessFile(
        int(client.report["pid"]), 0, client.outcome, client.reason, client.file, client.is_rank
    )


class TaskRunner:
    def __init__(
        self,
        directory: str,
        task: CaptureTask,
        is_cancelled: Callable[[], bool],
        release: Callable[[int], None],
        log: Callable[[str], None],
    ) -> None:
        """`release` tells the daemon that a pid is free for another request."""
        self._directory = directory
        self._task = task
        self._is_cancelled = is_cancelled
        self._release = release
        self._log = log
        self._config = config.parse(task.config, was_accepted=True)
        self._folders = {int(pid): path for pid, path in task.folders.items()}
        self._unaccounted = set(self._folders)
        self._room = task.room
        self._has_ranks = False

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(staging(self._directory))
            request, order, held = self._request(), None, list[_ProcessFile]()
            with contextlib.ExitStack() as ordered:
                if self._task.clients:
                    daemon = stack.enter_context(Daemon(self._directory))
                    clients = [one for one in listing.clients(daemon) if one.pid in self._task.clients]
                    settings = translation.for_kineto(self._config)
                    order = ordered.enter_context(ordering(daemon, clients, request, settings, folder))
                # If we were cancelled because the daemon stopped, a capture would start a new daemon.
                if self._task.workers and not self._is_cancelled():
                    taken = self._record(order.request if order else request, folder)
                    # A file with no rank must still go aside if a client turns out to be a rank.
                    held = [p for p in taken if order and not p.is_rank and not self._goes_aside(p)]
                    self._report([process for process in taken if process not in held])
                client_results = order.wait(self._is_cancelled) if order else []
            self._report([*held, *map(_client_file, client_results)])
        for pid in sorted(self._unaccounted):
            self._log(f"process {pid} has no trace: it, or the capture, ended before it could record")

    def _request(self) -> Request:
        task, asked = self._task, self._config
        roots = tuple((pid, birth_ns) for _, pid, birth_ns in task.workers)
        selection = Selection(roots, namespace=task.namespace)
        selection.born_ns = task.asked_ns if task.room else NEVER_NS
        window = translation.duration_ns(asked), translation.steps(asked)
        options, start_ns = translation.options(asked), translation.start_ns(asked)
        return Request(selection, options, "", *window, start_ns=start_ns, asks_for_gpu=True)

    def _record(self, request: Request, folder: str) -> list[_ProcessFile]:
        try:
            capture, observed = take_capture(self._directory, request, self._is_cancelled, warn=self._log)
            with contextlib.suppress(FileNotFoundError):  # if the spool was deleted, the export reports that
                owner.wait_for_saves(capture)
            thin_at_end(capture)
            # The capture is over, so its id is used only as the trace's `trace_id`.
            capture.id = self._config.values.get("REQUEST_TRACE_ID") or capture.id
            result = finish(capture, observed, f"{folder}/trace.json", per_process=True)
        except FsprofError as error:
            self._log(describe(error))
            return []
        for note in result.notes:
            self._log(note)
        here = {pid_there: pid for pid, pid_there, _ in self._task.workers}
        # With no process group, only the daemon can tell a rank from a script that started it.
        rank_pids = {
            p.pid
            for p in ranks_among(result.processes)
            if p.distributed["backend"] or here.get(p.pid) not in self._task.aside
        }
        return [
            _ProcessFile(
                here.get(p.pid, p.pid),
                here.get(p.ppid, p.ppid),
                p.outcome,
                "; ".join(p.reasons),
                p.file,
                p.pid in rank_pids,
            )
            for p in result.processes
            if p.outcome != "skipped"  # an unarmed descendant; the request did not select it
        ]

    def _report(self, taken: list[_ProcessFile]) -> None:
        for pid in self._unaccounted.intersection(process.pid for process in taken):
            self._release(pid)
            self._unaccounted.remove(pid)
        self._has_ranks |= any(process.is_rank for process in taken)
        for process in sorted(taken, key=lambda process: not process.is_rank):  # who gets the room first
            reason = f" ({process.reason})" if process.reason else ""
            if process.file:
                self._log(f"process {process.pid}: {self._publish(process, process.file)}{reason}")
            else:
                self._log(f"process {process.pid} has no trace: {process.outcome}{reason}")

    def _goes_aside(self, process: _ProcessFile) -> bool:
        """The daemon could only foresee who the ranks are. Their files have the last word."""
        if self._has_ranks:
            return not process.is_rank
        is_newborn = str(process.pid) not in self._task.folders
        return self._task.sets_newborn_aside if is_newborn else process.pid in self._task.aside

    def _publish(self, process: _ProcessFile, file: str) -> str:
        if process.pid not in self._folders:
            if not self._room:
                os.unlink(file)
                return "it began during the capture, and the process limit leaves no room for its trace"
            self._room -= 1
            self._folders[process.pid] = self._folders.get(process.ppid) or next(iter(self._folders.values()))
        log_file = self._config.values.get("ACTIVITIES_LOG_FILE", paths.DEFAULT_LOG_FILE)
        try:
            if self._goes_aside(process):
                path = paths.aside_for_process(log_file, process.pid, self._folders[process.pid])
                paths.make_folder_for(path)
            else:
                path = paths.for_process(log_file, process.pid, self._folders[process.pid])
            paths.publish(file, path)
        except FsprofError as error:
            return f"{error}. Its trace is kept as {file}"
        os.unlink(file)
        return f"wrote {path}"
