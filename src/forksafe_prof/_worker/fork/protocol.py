"""The steps around a fork, in order. docs/design.md gives the reasons, under the same numbers."""

from __future__ import annotations

from forksafe_prof._base import diagnostics
from forksafe_prof._base.settings import Settings
from forksafe_prof._base.units import MS_NS, format_duration
from forksafe_prof._native import core
from forksafe_prof._worker.fork.guard import ForkGuard
from forksafe_prof._worker.fork.threads import Threads

_EXIT_DEADLINE_NS = 300 * MS_NS


class Listener:
    """What the rest of the runtime hears of forks. None of these may wait."""

    def forking(self) -> None:
        """Before anything else, on the forking thread."""

    def forked(self, began_ns: int, overran: bool) -> None:
        """In the parent."""

    def born(self, began_ns: int) -> None:
        """In the child, which may be about to exec. `began_ns` is 0 if no hook ran before."""

    def returned(self) -> None:
        """In either, once fork() has returned."""

    def exiting(self) -> None:
        """At interpreter exit, after the threads."""


class ForkProtocol:
    def __init__(self, bell: core.Bell) -> None:
        self.guard = ForkGuard(bell)
        self.threads = Threads(bell, self.guard)
        self.listener = Listener()
        self.deadline_ns = Settings.fork_deadline_ns
        self._forks: dict[int, tuple[int, bool]] = {}  # by thread: when it began, and whether it overran

    def before(self) -> None:
        self._tell("forking")
        began_ns = core.now_ns()
        deadline_ns = began_ns + self.deadline_ns
        threads_left = self.threads.halt(deadline_ns)  # 1 and 2, holding nothing
        readers_left = self.guard.acquire_exclusive(deadline_ns, self.threads.stuck_keys())  # 3
        # 4: no join. A thread that is still here may be waiting for the guard that we now hold.
        overran = not (threads_left and readers_left)
        self._forks[core.thread_key()] = (began_ns, overran)
        if overran:
            culprit = "a fork_guard() block" if threads_left else "a runtime thread"
            deadline = format_duration(self.deadline_ns)
            diagnostics.report("fork-overrun", f"a fork went ahead of {culprit} (the deadline is {deadline})")

    def after_in_parent(self) -> None:
        self.guard.release_exclusive()  # 5
        self.threads.reopen()
        if fork := self._forks.pop(core.thread_key(), None):
            self._tell("forked", *fork)

    def after_in_child(self) -> None:
        core.free_locks(self._forks)
        began_ns, _ = self._forks.get(core.thread_key(), (0, False))
        self._forks = {}
        self.guard.reset_in_child()  # 6
        self.threads.reset_in_child()
        diagnostics.clear()
        self._tell("born", began_ns)

    def resume(self) -> None:
        self._tell("returned")
        self.threads.resume()

    def at_exit(self) -> None:
        core.close_door()
        self.threads.remove_all()
        self.threads.join_removed(core.now_ns() + _EXIT_DEADLINE_NS)
        self._tell("exiting")

    def _tell(self, event: str, *details: object) -> None:
        try:
            getattr(self.listener, event)(*details)
        except Exception as error:
            diagnostics.report_bug(event, error)
