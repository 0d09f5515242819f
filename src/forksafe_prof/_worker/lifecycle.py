"""The life of this process's worker: the public calls, then arming and disarming, then forks and exit.

Each public call begins with `core.catch_up()`, which notices a fork that C made without Python's hooks.
"""

from __future__ import annotations

import os

from forksafe_prof._base import diagnostics, fsprof_dir, procfs
from forksafe_prof._base.config_file import ConfigFile
from forksafe_prof._base.errors import describe
from forksafe_prof._base.settings import is_switched_off
from forksafe_prof._base.units import MS_NS, NEVER_NS, SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._spool import messages
from forksafe_prof._worker import checks, environment
from forksafe_prof._worker.collectors.gpu.session import session as gpu
from forksafe_prof._worker.flight import Flight, window_from_environment
from forksafe_prof._worker.fork import hooks
from forksafe_prof._worker.fork.hooks import protocol
from forksafe_prof._worker.fork.lock import Lock
from forksafe_prof._worker.fork.protocol import ForkListener
from forksafe_prof._worker.identity import Identity
from forksafe_prof._worker.integrations.table import INTEGRATIONS
from forksafe_prof._worker.polls import Polls
from forksafe_prof._worker.rank import rank
from forksafe_prof._worker.worker import Worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_CALL_DEADLINE_NS = 2 * SECOND_NS
_WORK_WAIT_NS = 50 * MS_NS

# Protects the variables below and everything in the worker. Fork hooks never wait for it, so a child
# may inherit it held, and frees it.
_lock = Lock()
_worker: Worker | None = None
_chosen_role: str | None = None
# Who wants the process armed: the program itself, and each trace() block that is running.
_wanted_by: set[object] = set()
_PROGRAM = object()
_polls = Polls()  # they outlast a worker: CUPTI or torch's profiler may still be stopping at the next start()


def start() -> None:
    """Arm this process and its future Python descendants. Idempotent and thread-safe; it never raises."""
    arm_for(_PROGRAM)


def stop() -> None:
    """Disarm this process. Afterwards it has no thread and no descriptor of ours."""
    core.catch_up()
    core.shielded(_stop_and_join)()


def arm_for(user: object) -> None:
    """`user` is the program or a trace() block."""
    if _worker is not None or not (is_switched_off() or checks.ARMING_FAULT):
        core.catch_up()
        core.shielded(_load_and_start)(user)


def disarm_for(user: object) -> None:
    """Undoes `arm_for`. The process stays armed while anyone else wants that."""
    core.catch_up()
    core.shielded(_stop_and_join_if_last)(user)


def set_role(name: str) -> None:
    """Name this process in `fsprof ps` and in traces. Children do not inherit the name."""
    role = str(name)
    _call(lambda: _set_role(role))


def status() -> dict[str, Any]:
    """State, connection, collectors and recent problems, as plain data."""
    core.catch_up()
    worker = _worker  # read with no lock, so that it answers even when a runtime thread is stuck
    recording = worker.recording if worker else None
    if recording and not recording.is_live:
        recording = None
    problems = worker.problems() + _home_problems(worker.home) if worker else _unarmed_problems()
    config = worker.config if worker else None
    return {
        "state": "recording" if recording else "armed" if worker else "off",
        "connected": core.monitor_is_connected(),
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
    """Joins or leaves a capture now, and waits until its collectors have followed. trace() calls it."""
    _call(lambda: _worker.reconsider(must_read_home=True) if _worker else None)
    core.await_last_samples(core.now_ns() + _CALL_DEADLINE_NS)
    core.shielded(gpu.settle)()
    core.shielded(_tell_safe_point)()


def _reconsider() -> None:
    """For when the role has changed: a capture may select the new one."""
    _call(lambda: _worker.reconsider() if _worker and _worker.is_launched else None)


def _unarmed_problems() -> list[tuple[str, str, int]]:
    return checks.PROBLEMS + diagnostics.recent()


def _home_problems(home: str) -> list[tuple[str, str, int]]:
    try:
        fsprof_dir.check_writable(home)
        fsprof_dir.socket_path(home)
    except fsprof_dir.DirectoryError as error:
        return [("directory", str(error), 1)]
    return []


def _call(action: Callable[[], None]) -> None:
    """Changes the worker from one of the program's threads, where Ctrl-C cannot cut the change short."""
    core.catch_up()
    core.shielded(_run_exclusively)(action)


def _run_exclusively(action: Callable[[], None]) -> None:
    if not _acquire_lock_and_guard(core.now_ns() + _CALL_DEADLINE_NS):
        diagnostics.report("stuck", "a call was skipped because a runtime thread is stuck")
        return
    try:
        action()
    except Exception as error:
        _report_failure(error)
    finally:
        protocol.guard.release_shared()
        _lock.release()


def _acquire_lock_and_guard(deadline_ns: int) -> bool:
    """Never waits for one while holding the other.

    A fork waits for whoever holds the guard. And a fork_guard() block that the fork is waiting for may make
    a call of ours, which needs the lock.
    """
    while _lock.acquire(deadline_ns):
        if protocol.guard.acquire_shared(0):
            return True
        _lock.release()
        if not protocol.guard.acquire_shared(deadline_ns):
            protocol.guard.force_shared()
        if _lock.acquire(0):
            return True
        protocol.guard.release_shared()
    return False


def _report_failure(error: Exception) -> None:
    if isinstance(error, TimeoutError) and error.args:  # one that a thread has sent has none
        diagnostics.report("stuck", "a call was cut short because the monitor thread is stuck")
    else:
        diagnostics.report_bug("a call", error)


def _work() -> int:
    """Run for the monitor, by the main thread or the config thread. Returns when it is next due.

    A fork waits for it, so it waits for nothing. If a call of the program's is under way it returns 0.
    """
    if not _lock.acquire(0):
        return 0
    try:
        if not protocol.guard.acquire_shared(0):
            return 0
        try:
            due_ns = _worker.work() if _worker and _worker.is_launched else NEVER_NS
            _apply_settings()
            return due_ns
        finally:
            protocol.guard.release_shared()
    except Exception as error:
        _report_failure(error)
        return core.now_ns() + SECOND_NS
    finally:
        _lock.release()


def _apply_settings() -> None:
    if _worker:
        protocol.deadline_ns = _worker.config.settings.fork_deadline_ns


def _load_and_start(user: object) -> None:
    """Reads the config file before it takes the guard, or forks would wait for the parser's import."""
    worker = _worker
    try:
        config = worker.config if worker else ConfigFile()
    except Exception as error:
        _report_failure(error)
    else:
        _run_exclusively(lambda: _start(user, config))


def _start(user: object, config: ConfigFile) -> None:
    global _worker
    _wanted_by.add(user)
    if _worker:
        return
    hooks.install()
    core.follow_time_namespace()  # the kernel lets a process change it only while it has no thread of ours
    identity = Identity()
    identity.chosen_role = _chosen_role
    home = fsprof_dir.locate()
    core.set_work(_work, _WORK_WAIT_NS)
    core.prepare_monitor(
        os.fsencode(home), os.fsencode(config.path or ""), messages.VERSION, _CALL_DEADLINE_NS
    )
    config.refresh()  # again, since the monitor notices changes only from now on
    _worker = Worker(home, identity, config, _polls)
    _apply_settings()
    if _worker.config.path or os.environ.get("FSPROF_FLIGHT"):
        _worker.flight = Flight(_worker.home, identity, _worker.config, window_from_environment())
    environment.export(_worker)
    _show_as_armed(_worker)
    for integration in INTEGRATIONS:
        integration.install(_reconsider)
    _worker.launch(in_child=False)


def _show_as_armed(worker: Worker) -> None:
    """Puts a marker in /proc/PID/maps, by which commands tell an armed process from one that is not."""
    try:
        core.set_marker(procfs.marker_name(worker.home))
    except OSError as error:
        diagnostics.report("marker", f"others cannot see that this process is armed: {describe(error)}")


def _stop_and_join() -> None:
    """Signals everything under the lock and the guard, and then waits holding neither."""
    _run_exclusively(_stop)
    _join()


def _stop_and_join_if_last(user: object) -> None:
    _wanted_by.discard(user)
    _run_exclusively(lambda: None if _wanted_by else _stop())
    if not _worker:
        _join()


def _join() -> None:
    gpu.settle()
    _pause_integrations()
    if not core.join_threads(core.now_ns() + _CALL_DEADLINE_NS):
        diagnostics.report("stuck", "stop() left a runtime thread behind, because it is stuck")


def _stop() -> None:
    global _worker
    worker, _worker = _worker, None
    _wanted_by.discard(_PROGRAM)
    if worker:
        core.set_marker()
        environment.restore()
        for integration in INTEGRATIONS:
            integration.uninstall()
        worker.close()
        core.stop_monitor(core.now_ns() + _CALL_DEADLINE_NS)


def _set_role(role: str) -> None:
    global _chosen_role
    _chosen_role = role
    if _worker:
        _worker.identity.chosen_role = role
        if _worker.is_launched:
            _worker.reconsider()


def _tell_safe_point() -> None:
    for integration in INTEGRATIONS:
        integration.at_safe_point()


def _pause_integrations() -> None:
    for integration in INTEGRATIONS:
        integration.pause()


# Each part with state of its own lists its reset here. A child runs them in this order, after the fork
# protocol has reset the guard, and before it builds its own worker.
_RESETS_IN_CHILD: tuple[Callable[[], None], ...] = (
    _lock.reset_in_child,  # a thread that does not exist in the child may have held it
    _polls.reset_in_child,
    rank.reset_in_child,
    *(integration.reset_in_child for integration in INTEGRATIONS),  # they decide the child's role
    gpu.reset_in_child,
)


class _WorkerListener(ForkListener):
    """The worker's part in a fork. A child calls `after_fork_in_child`, and then `after_fork_returned`."""

    def before_fork(self) -> None:
        _pause_integrations()  # or the child would inherit a running profiler, with its events and locks

    def after_fork_in_parent(self, began_ns: int, overran: bool) -> None:
        worker = _worker
        if worker and (recording := worker.recording):
            recording.note_fork(began_ns, overran)
        if worker and worker.flight:
            worker.flight.note_fork(began_ns, overran)

    def after_fork_in_child(self, began_ns: int) -> None:
        """Abandons the parent's state and builds a new worker, but starts nothing: an exec may come next."""
        global _worker, _chosen_role, _wanted_by
        for reset in _RESETS_IN_CHILD:
            try:
                reset()
            except Exception as error:  # carry on, or the child would keep its parent's worker and socket
                diagnostics.report_bug("a reset after a fork", error)
        parent, _worker, _chosen_role = _worker, None, None
        _wanted_by = {_PROGRAM} if parent else set()  # its parent's trace() blocks do not disarm it
        if parent:
            _worker = parent.for_child(Identity(parent.identity, began_ns))
            _worker.continue_capture(parent)

    def after_fork_returned(self) -> None:
        """A child launches its new worker. In the parent, what `before_fork` paused can start again."""
        worker = _worker
        if worker and not worker.is_launched and not any(it.is_about_to_exec() for it in INTEGRATIONS):
            _run_exclusively(self._launch_child)
        else:
            _tell_safe_point()

    def _launch_child(self) -> None:
        if _worker and not _worker.is_launched:  # another thread may have got the lock first
            _show_as_armed(_worker)
            _worker.launch(in_child=True)

    def at_exit(self) -> None:
        """Saves what is still in memory, and notes the exit. It skips the note if the lock is taken."""
        gpu.close()
        worker = _worker
        if worker and _lock.acquire(0):
            try:
                if worker.recording:
                    worker.recording.note_exit()
                if worker.flight:
                    worker.flight.note_leaving("exit")
            finally:
                _lock.release()
        _pause_integrations()


protocol.listener = _WorkerListener()
