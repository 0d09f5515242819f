"""multiprocessing: the names of its processes, and the ways in which its children end.

The same goes for its copies, multiprocess and billiard, and for loky, which joblib uses and is built on it.
"""

from __future__ import annotations

import sys

from forksafe_prof._native import core
from forksafe_prof._worker.imports import ImportWatcher, module_globals
from forksafe_prof._worker.integrations.contract import Integration
from forksafe_prof._worker.wrapping import do_nothing, patch, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Each has its own `process` and `util` modules. billiard is first, since it makes its current process
# multiprocessing's too.
_PACKAGES = ("billiard", "multiprocessing", "multiprocess")
_SPAWN_FLAGS = ("--multiprocessing-fork", "--billiard-fork")
_LOKY_PROGRAM = "loky.backend.popen_loky_posix"
_ABOUT_TO_RUN = ("child process calling self.run()", "child process %s calling self.run()")
# By module: what a pool's workers run. Its second argument is the queue of results.
_POOL_FUNCTIONS = {
    "multiprocessing.pool": "worker",
    "multiprocess.pool": "worker",
    "loky.process_executor": "_process_worker",
    "joblib.externals.loky.process_executor": "_process_worker",
}
_LAST_PRIORITY = -1000  # finalizers run from the highest priority to the lowest


class MultiprocessingIntegration(Integration):
    helper_programs = (
        (".resource_tracker import main", "resource tracker"),
        (".semaphore_tracker import main", "resource tracker"),
        (".forkserver import main", "fork server"),
        (".spawn import spawn_main", "spawned worker"),
        (_LOKY_PROGRAM, "spawned worker"),
    )

    def __init__(self) -> None:
        self._inherited: dict[str, object] = {}  # by package: the parent's process and its name, at the fork
        self._finalizers: dict[Callable[[], None], _Finalizer] = {}
        self._watched: set[tuple[str, str]] = set()  # a child inherits this, as it does the wrappers
        self._on_new_role: Callable[[], None] = do_nothing
        # A spawned child may not have its name yet.
        self._spawner = _spawning_package()
        self._watcher = ImportWatcher({f"{self._spawner}.util": lambda util: self._watch_names()})

    def identify(self, program: str) -> None:
        self._inherited = {}

    def install(self, on_new_role: Callable[[], None]) -> None:
        self._on_new_role = on_new_role
        if self._spawner and (self._spawner, "info") not in self._watched:
            self._watcher.install()

    def uninstall(self) -> None:
        self._watcher.uninstall()

    def reset_in_child(self) -> None:
        self._inherited, self._finalizers = {package: _current_process(package) for package in _PACKAGES}, {}
        self._watch_names()

    def _watch(self, name: str, attach: Callable[[Any], None]) -> None:
        """Calls `attach` once with each loaded `util` module that has this function."""
        for package in _PACKAGES:
            if (package, name) not in self._watched and name in module_globals(f"{package}.util"):
                self._watched.add((package, name))
                attach(sys.modules[f"{package}.util"])

    def _watch_names(self) -> None:
        """A child may block for good as soon as it has its name, and then no Python could be run to learn it.

        Every kind of child logs that it is about to call `run`. No other hook is called by them all.
        """

        def on_log(message: object = None, *args: object) -> None:
            if type(message) is str and message in _ABOUT_TO_RUN:
                self._on_new_role()

        def attach(util: Any) -> None:
            util.info = wrap(util.info, on_log)

        self._watcher.uninstall()
        self._watch("info", attach)

    def _starting_package(self) -> str | None:
        """The one whose child this process is. The others may still have an ancestor's process object."""
        for package in _PACKAGES:
            # The name counts too: a fork server's child renames the inherited object, then replaces it.
            process, name = current = _current_process(package)
            if current != self._inherited.get(package) and (_has_parent(process) or _is_own_name(name)):
                return package
        return None

    def role(self, so_far: str | None) -> str | None:
        package = self._starting_package()
        name = _current_process(package)[1] if package else None
        return name if _is_own_name(name) else so_far

    def call_at_exit(self, action: Callable[[], None], last: bool = False) -> None:
        self._finalizers.setdefault(action, _Finalizer(action, last))
        # A child drops every finalizer as it starts, even those made since the fork, so we renew ours then.
        # Not by register_after_fork: we may have interrupted the child's loop over what that adds to.
        self._watch(
            "_run_after_forkers", lambda util: patch(util, "_run_after_forkers", None, self._renew_finalizers)
        )
        self._renew_finalizers()

    def _renew_finalizers(self, *args: object) -> None:
        package = self._starting_package() or "multiprocessing"
        for finalizer in list(self._finalizers.values()):
            finalizer.register(package)
        # billiard's pool workers skip the finalizers too. On this one object, so that no class changes.
        worker = self._billiard_pool_worker()
        if self._finalizers and hasattr(worker, "_do_exit") and "_do_exit" not in vars(worker):
            worker._do_exit = wrap(worker._do_exit, self._run_finalizers)

    def _run_finalizers(self, *args: object) -> None:
        for finalizer in sorted(self._finalizers.values(), key=lambda it: -it.priority):
            finalizer.run()

    def call_before_kill(self, action: Callable[[], None]) -> None:
        """`with Pool()` terminates its workers as soon as it has the last result, so act before each one."""
        # On this one connection, so that no class of the program's changes.
        results: Any = getattr(self._queue_of_results(), "_writer", None)
        if results is not None and "send_bytes" not in vars(results):
            results.send_bytes = wrap(results.send_bytes, lambda *args: action())

    def _own_process(self) -> Any:
        package = self._starting_package()
        return _current_process(package)[0] if package else None

    def _billiard_pool_worker(self) -> Any:
        target = getattr(self._own_process(), "_target", None)
        return target if isinstance(target, module_globals("billiard.pool").get("Worker", ())) else None

    def _queue_of_results(self) -> object:
        """None unless this process is a pool's worker."""
        process = self._own_process()
        target = getattr(process, "_target", None)
        functions = (module_globals(module).get(name) for module, name in _POOL_FUNCTIONS.items())
        if target is not None and any(target is function for function in functions):
            return process._args[1]
        return getattr(self._billiard_pool_worker(), "outq", None)


def _spawning_package() -> str | None:
    """The one that started this interpreter as its child, if any did."""
    command = " ".join(sys.orig_argv)
    if _LOKY_PROGRAM not in command and not any(flag in sys.orig_argv for flag in _SPAWN_FLAGS):
        return None
    return next((package for package in _PACKAGES if f"from {package}.spawn " in command), "multiprocessing")


def _current_process(package: str) -> tuple[Any, Any]:
    """What its `current_process()` returns, and that one's name. Both are None if it is not loaded."""
    process = module_globals(f"{package}.process").get("_current_process")
    return process, getattr(process, "_name", None)


def _has_parent(process: object) -> bool:
    return getattr(process, "_parent_pid", None) is not None


def _is_own_name(name: object) -> bool:
    return isinstance(name, str) and name != "MainProcess"


class _Finalizer:
    """multiprocessing's children skip atexit. They run its own finalizers instead."""

    def __init__(self, action: Callable[[], None], last: bool) -> None:
        self.priority: int = _LAST_PRIORITY if last else 0
        self._package = ""
        self._action = (lambda: _call_after_threads(action, self._package)) if last else action
        self._registered: Any = None

    def register(self, package: str) -> None:
        if self._registered and package != self._package:  # it was asked for before the child had started
            self._registered.cancel()
        util = module_globals(f"{package}.util")
        if "Finalize" in util and not (self._registered and self._registered.still_active()):
            self._package = package
            self._registered = util["Finalize"](None, core.shielded(self._action), exitpriority=self.priority)

    def run(self) -> None:
        """Does nothing if it has run."""
        if self._registered:
            self._registered()


def _call_after_threads(action: Callable[[], None], package: str) -> None:
    """Some Pythons run a child's finalizers before they wait for its other threads. billiard never waits."""
    if not _has_parent(_current_process(package)[0]):
        return  # the main process has more of the program's exit handlers to come, and then our own
    threading = sys.modules["threading"]
    others = (it for it in threading.enumerate() if not it.daemon and it is not threading.current_thread())
    if package != "billiard" and any(others):
        patch(threading, "_shutdown", None, lambda *args: action())
    else:
        action()
