"""Arming and disarming: the one start-up path, and what forks and exit do to the worker."""

from __future__ import annotations

import os

from forksafe_prof._base import diagnostics, fsprof_dir, procfs
from forksafe_prof._base.config_file import ConfigFile
from forksafe_prof._base.errors import describe
from forksafe_prof._base.settings import is_switched_off
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._worker import environment
from forksafe_prof._worker.collectors.gpu.session import session as gpu
from forksafe_prof._worker.fork import hooks
from forksafe_prof._worker.fork.hooks import protocol
from forksafe_prof._worker.fork.lock import Lock
from forksafe_prof._worker.fork.protocol import ForkListener
from forksafe_prof._worker.identity import Identity
from forksafe_prof._worker.integrations.table import INTEGRATIONS
from forksafe_prof._worker.worker import Worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_CALL_DEADLINE_NS = 2 * SECOND_NS

# Protects the two below and everything in the worker. Hooks never wait for it; a child frees it.
_lock = Lock()
_worker: Worker | None = None
_chosen_role: str | None = None


def start() -> None:
    """Arm this process and its future Python descendants. Idempotent and thread-safe; it never raises."""
    if _worker is not None or not is_switched_off():
        _call(_start)


def stop() -> None:
    """Disarm this process. Afterwards it has no thread and no descriptor of ours."""
    core.catch_up()
    core.shielded(_stop_and_join)()


def set_role(name: str) -> None:
    """Name this process in `fsprof ps` and in traces. Children do not inherit the name."""
    role = str(name)
    _call(lambda: _set_role(role))


def status() -> dict[str, Any]:
    """State, connection, collectors and recent problems, as plain data."""
    core.catch_up()
    worker = _worker  # read with no lock, so that it answers even when a runtime thread is stuck
    recording = worker.captures.recording if worker else None
    if recording and recording.capture.has_ended():
        recording = None
    problems = worker.problems() + _home_problems(worker.home) if worker else diagnostics.recent()
    config = worker.config if worker else None
    return {
        "state": "recording" if recording else "armed" if worker else "off",
        "connected": bool(worker and worker.client.is_registered),
        "role": worker.identity.role if worker else _chosen_role,
        "job": worker.identity.job if worker else None,
        "directory": worker.home if worker else None,
        "capture": recording.capture.id if recording else None,
        "collectors": recording.states if recording else {},
        "flight": worker.flight.seconds if worker and worker.flight else 0,
        "config": config.path if config else None,
        "settings": config.settings.as_data() if config else {},
        "problems": [{"name": name, "message": text, "count": count} for name, text, count in problems],
    }


def current_worker() -> Worker | None:
    core.catch_up()
    return _worker


def look_for_captures() -> None:
    """For the edges of a trace() block."""
    _call(lambda: _worker.look() if _worker else None)
    core.shielded(gpu.settle)()
    core.shielded(_tell_safe_point)()


def _reconsider() -> None:
    """A new role may be one that a capture selects."""
    _call(lambda: _worker.captures.reconsider() if _worker else None)


def _home_problems(home: str) -> list[tuple[str, str, int]]:
    try:
        fsprof_dir.check_writable(home)
        fsprof_dir.socket_path(home)
    except fsprof_dir.DirectoryError as error:
        return [("directory", str(error), 1)]
    return []


def _call(action: Callable[[], None]) -> None:
    core.catch_up()
    core.shielded(_run_exclusively)(action)


def _run_exclusively(action: Callable[[], None]) -> None:
    """The lock first and the guard second, so that nobody waits while holding the guard."""
    deadline_ns = core.now_ns() + _CALL_DEADLINE_NS
    if not _lock.acquire(deadline_ns):
        diagnostics.report("stuck", "a call was skipped because a runtime thread is stuck")
        return
    try:
        if not protocol.guard.acquire_shared(deadline_ns):
            protocol.guard.force_shared()
        try:
            action()
        finally:
            protocol.guard.release_shared()
    except Exception as error:
        diagnostics.report_bug("a call", error)
    finally:
        _lock.release()


def _start() -> None:
    global _worker
    if _worker:
        return
    hooks.install()
    identity = Identity()
    identity.chosen_role = _chosen_role
    _worker = Worker(fsprof_dir.locate(), identity, ConfigFile(), protocol, _lock)
    if _worker.config.path or os.environ.get("FSPROF_FLIGHT"):
        from forksafe_prof._worker.flight import Flight, window_from_environment

        _worker.flight = Flight(_worker.home, identity, _worker.config, window_from_environment())
    environment.export(_worker)
    _mark(_worker)
    for integration in INTEGRATIONS:
        integration.install(_reconsider)
    _worker.launch(in_child=False)


def _mark(worker: Worker) -> None:
    try:
        core.set_marker(procfs.marker_name(worker.home))
    except OSError as error:
        diagnostics.report("marker", f"others cannot see that this process is armed: {describe(error)}")


def _stop_and_join() -> None:
    _run_exclusively(_stop)
    gpu.settle()
    _pause_integrations()
    if not protocol.threads.join_removed(core.now_ns() + _CALL_DEADLINE_NS):
        diagnostics.report("stuck", "stop() left a runtime thread behind, because it is stuck")


def _stop() -> None:
    global _worker
    worker, _worker = _worker, None
    if worker:
        core.set_marker()
        environment.restore()
        for integration in INTEGRATIONS:
            integration.uninstall()
        worker.close()
        protocol.threads.remove_all()


def _set_role(role: str) -> None:
    global _chosen_role
    _chosen_role = role
    if _worker:
        _worker.identity.chosen_role = role
        _worker.captures.reconsider()
        if _worker.flight:
            _worker.flight.refresh()


def _launch_child() -> None:
    if _worker and not _worker.is_launched:
        _mark(_worker)
        _worker.launch(in_child=True)


def _tell_safe_point() -> None:
    for integration in INTEGRATIONS:
        integration.at_safe_point()


def _pause_integrations() -> None:
    for integration in INTEGRATIONS:
        integration.pause()


class _WorkerListener(ForkListener):
    def before_fork(self) -> None:
        _pause_integrations()  # or the child would inherit a running profiler, with its events and locks

    def after_fork_in_parent(self, began_ns: int, overran: bool) -> None:
        worker = _worker
        if worker and (recording := worker.captures.recording):
            recording.note_fork(began_ns, overran)
        if worker and worker.flight:
            worker.flight.note_fork(began_ns, overran)

    def after_fork_in_child(self, began_ns: int) -> None:
        global _worker, _chosen_role
        _lock.reset_in_child()
        for integration in INTEGRATIONS:
            integration.reset_in_child()
        gpu.reset_in_child()
        parent, _worker, _chosen_role = _worker, None, None
        if parent:
            _worker = parent.for_child(Identity(parent.identity, began_ns))

    def after_fork_returned(self) -> None:
        worker = _worker
        if worker and not worker.is_launched and not any(it.is_about_to_exec() for it in INTEGRATIONS):
            _run_exclusively(_launch_child)
        else:
            _tell_safe_point()

    def at_exit(self) -> None:
        gpu.close()
        worker = _worker
        if worker and _lock.acquire(0):
            try:
                worker.client.close()
                if worker.captures.recording:
                    worker.captures.recording.note_exit()
                if worker.flight:
                    worker.flight.note_leaving("exit")
            finally:
                _lock.release()
        _pause_integrations()


protocol.listener = _WorkerListener()
