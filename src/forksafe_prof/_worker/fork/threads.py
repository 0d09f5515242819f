"""Our background threads: stopped for each fork, restarted after it, and joined in stop() or at exit."""

from __future__ import annotations

from forksafe_prof._base import diagnostics
from forksafe_prof._base.errors import describe
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._worker.fork.guard import DepthByThread, ForkGuard, wait_until

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Forks from several threads can overlap without end, and our threads would then never run. Once they have
# been stopped for this long, a new fork first lets them do what is due.
_TURN_NS = 20 * MS_NS


class Threads:
    """Every background thread of this process.

    It has no lock that a fork could leave held. As in the guard, a thread that forks and one that starts our
    threads each write their key down and then look for the other's, so at least one of them sees the other.
    """

    def __init__(self, changed: core.FutexEvent, guard: ForkGuard) -> None:
        self._changed = changed
        self._guard = guard
        self._wanted: dict[core.BackgroundThread, None] = {}  # these run whenever no fork is under way
        self._removed: dict[core.BackgroundThread, None] = {}  # told to leave, and not yet seen to have gone
        self._stuck_at: dict[core.BackgroundThread, int] = {}  # its `busy_id` when a fork stopped waiting
        self._forkers = DepthByThread()  # while there are any, no background thread may start
        self._starters = DepthByThread()
        self._halted_ns = 0

    def reset_in_child(self) -> None:
        """Joins nothing: the parent's threads do not exist in the child."""
        core.free_locks(self, self._wanted, self._removed)
        for thread in self._all():
            thread.close()
        self._wanted, self._removed, self._stuck_at = {}, {}, {}
        self._forkers, self._starters = DepthByThread(), DepthByThread()

    def _all(self) -> dict[core.BackgroundThread, None]:
        # Read in this order, a thread that `remove` is moving from one to the other cannot be missed.
        return self._wanted.copy() | self._removed.copy()

    def add(self, name: str, callback: Callable[[], int], due_ns: int) -> core.BackgroundThread:
        """Makes a thread, for `resume` to start. `callback` returns the time at which it is next due.

        It runs with the guard held shared, so it must not wait.
        """

        def guarded_callback() -> int:
            if not self._guard.acquire_shared(core.now_ns() + SECOND_NS, thread.signalled):
                return 0  # a fork is under way; the callback stays due for when the thread is restarted
            try:
                return callback()
            except Exception as error:
                diagnostics.report_bug(name, error)
                thread.watch_fd(-1)
                return core.now_ns() + SECOND_NS
            finally:
                self._guard.release_shared()

        thread = core.BackgroundThread(name, guarded_callback, due_ns)
        self._wanted[thread] = None
        return thread

    def remove(self, thread: core.BackgroundThread) -> None:
        """Signals the thread to leave, and does not wait. `join_removed` does that later."""
        if thread in self._wanted:
            self._removed[thread] = None
            self._wanted.pop(thread, None)
        thread.signal()
        self._changed.notify()

    def resume(self) -> str | None:
        """Starts every wanted thread, unless a fork is under way. Returns why one could not start."""
        me = core.thread_key()
        failure = None
        self._starters.enter(me)
        try:
            for thread in self._wanted.copy():
                try:
                    self._start_if_wanted(thread)
                except OSError as error:
                    failure = f"cannot start a thread: {describe(error)}"
                    diagnostics.report("thread-start", failure)
        finally:
            self._starters.leave(me)
            self._changed.notify()
        return failure

    def _start_if_wanted(self, thread: core.BackgroundThread) -> None:
        # A fork or a `remove` can come between the check and the start, and its signal would then be lost.
        # So check again after acting, until the answer stays the same.
        done = None
        while (wanted := thread in self._wanted and not self._forkers) != done:
            if wanted:
                thread.start()
            elif done:
                thread.signal()
                self._changed.notify()
            done = wanted

    def halt(self, deadline_ns: int) -> bool:
        """Signals every thread, then waits for them all to go. Follow with `reopen`.

        False if a thread was still there at the deadline.
        """
        me = core.thread_key()
        self._give_threads_a_turn(me, deadline_ns)
        self._forkers.enter(me)
        for thread in self._wanted.copy():
            thread.signal()
        self._changed.notify()
        if self._starters:
            wait_until(lambda: not self._starters.others(me), self._changed, deadline_ns)
        in_time = True
        for thread in self._all():
            if thread.wait_gone(0 if self._is_stuck(thread) or thread.key() == me else deadline_ns):
                self._forget(thread)
            else:
                self._stuck_at[thread] = thread.busy_id()
                in_time = False
        return in_time

    def _give_threads_a_turn(self, me: int, deadline_ns: int) -> None:
        """If other forks have kept our threads stopped for long, waits for those, and restarts them."""
        now_ns = core.now_ns()
        if not self._forkers:
            self._halted_ns = now_ns
        elif me not in self._forkers and now_ns - self._halted_ns > _TURN_NS:
            halted_ns = self._halted_ns
            wait_until(
                lambda: not self._forkers or self._halted_ns != halted_ns,
                self._changed,
                (now_ns + deadline_ns) // 2,
            )
            self.resume()
            self._halted_ns = core.now_ns()

    def _forget(self, thread: core.BackgroundThread) -> None:
        """For a thread that has gone."""
        self._stuck_at.pop(thread, None)
        if thread not in self._wanted:
            thread.close()
            self._removed.pop(thread, None)

    def _is_stuck(self, thread: core.BackgroundThread) -> bool:
        """It is still in the very call that an earlier fork gave up on, so later forks do not wait again."""
        return self._stuck_at.get(thread) == thread.busy_id() != 0

    def stuck_keys(self) -> list[int]:
        return [thread.key() for thread in self._stuck_at.copy() if self._is_stuck(thread)]

    def reopen(self) -> None:
        """Ends a `halt`: threads may start again, though none is started here."""
        self._forkers.leave(core.thread_key())
        self._changed.notify()

    def remove_all(self) -> None:
        for thread in self._wanted.copy():
            self.remove(thread)

    def join_removed(self, deadline_ns: int) -> bool:
        """With deadline 0 it only forgets those that have gone.

        Never wait here in a fork hook or with the guard held: the thread may be waiting for the guard.
        """
        all_gone = True
        for thread in self._removed.copy():
            if thread.wait_gone(0 if thread.key() == core.thread_key() else deadline_ns):
                self._forget(thread)
            else:
                all_gone = False
        return all_gone

    def count(self) -> int:
        return sum(not thread.wait_gone(0) for thread in self._all())
