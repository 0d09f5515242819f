"""What happens around a fork, in order. docs/design.md draws it, with the same numbers and the reasons.

Every fork that runs Python's hooks takes this one path. `_native/runtime/fork.c` calls these methods, with
signal handlers, garbage collection and tracers held off. `threads.c`, beside it, stops and starts threads.
"""

from __future__ import annotations

from forksafe_prof._base import diagnostics
from forksafe_prof._base.errors import describe
from forksafe_prof._base.settings import Settings
from forksafe_prof._base.units import MS_NS, format_duration
from forksafe_prof._native import core
from forksafe_prof._worker.fork.guard import ForkGuard

_EXIT_DEADLINE_NS = 300 * MS_NS


class ForkListener:
    """What the rest of the runtime hears of forks. None of these may wait."""

    def before_fork(self) -> None:
        """Before anything else, on the forking thread."""

    def after_fork_in_parent(self, began_ns: int, overran: bool) -> None:
        """`overran` says that the fork went ahead at its deadline."""

    def after_fork_in_child(self, began_ns: int) -> None:
        """The child may be about to exec, so leave no mark yet. `began_ns` is 0 if no hook ran before."""

    def after_fork_returned(self) -> None:
        """In the parent and in the child, once fork() has returned to the program."""

    def at_exit(self) -> None:
        """At interpreter exit, after our threads have been joined."""


class ForkProtocol:
    def __init__(self, changed: core.FutexEvent) -> None:
        self.guard = ForkGuard(changed)
        self.listener = ForkListener()
        self.deadline_ns = Settings.fork_deadline_ns
        self._forks: dict[int, tuple[int, bool]] = {}  # by thread: when it began, and whether it overran

    def before(self) -> None:
        self._tell("before_fork")
        began_ns = core.now_ns()
        deadline_ns = began_ns + self.deadline_ns
        # 1 and 2: signal our threads, and wait for them to go while we hold nothing that they could need.
        threads_left = core.halt_threads(deadline_ns)
        # 3: wait for the program's fork_guard() blocks to end, and keep new ones out. Work of ours that is
        # still under way has been waited for already.
        readers_left = self.guard.acquire_exclusive(deadline_ns, core.work_thread_key())
        # 4: no join. A thread that is still here is told to carry on afterwards.
        overran = not (threads_left and readers_left)
        self._forks[core.thread_key()] = (began_ns, overran)
        if overran:
            culprit = "a fork_guard() block" if threads_left else "a runtime thread"
            deadline = format_duration(self.deadline_ns)
            diagnostics.report("fork-overrun", f"a fork went ahead of {culprit} (the deadline is {deadline})")

    def after_in_parent(self) -> None:
        # 5: release the guard. The threads restart in `resume`.
        self.guard.release_exclusive()
        core.reopen_threads()
        if fork := self._forks.pop(core.thread_key(), None):
            self._tell("after_fork_in_parent", *fork)

    def after_in_child(self) -> None:
        # 6: abandon what was inherited, and build anew. After a fork from C, `before` has not run.
        core.free_locks(self._forks)
        began_ns, _ = self._forks.get(core.thread_key(), (0, False))
        self._forks = {}
        self.guard.reset_in_child()
        diagnostics.clear()
        self._tell("after_fork_in_child", began_ns)

    def resume(self) -> None:
        """The end of 5 and of 6. It runs once fork() has returned, since Python counts threads until then."""
        self._tell("after_fork_returned")
        self.restart_threads()

    def restart_threads(self) -> None:
        try:
            core.resume_threads()
        except OSError as error:
            diagnostics.report("thread-start", f"cannot start a thread: {describe(error)}")

    def at_exit(self) -> None:
        deadline_ns = core.now_ns() + _EXIT_DEADLINE_NS
        core.close_door()
        core.stop_monitor(deadline_ns)
        core.join_threads(deadline_ns)
        self._tell("at_exit")

    def _tell(self, event: str, *details: object) -> None:
        """A listener that fails must not keep the rest of the protocol from running."""
        try:
            getattr(self.listener, event)(*details)
        except Exception as error:
            diagnostics.report_bug(event, error)
