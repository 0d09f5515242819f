"""The runtime's threads: stopped for each fork, restarted after it, and joined only at the end."""

from __future__ import annotations

from forksafe_prof._base import diagnostics
from forksafe_prof._base.errors import describe
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._worker.fork.guard import ForkGuard, Holders, wait_until

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Forks from several threads can overlap without end. After this long, a new one lets the jobs have a turn.
_TURN_NS = 20 * MS_NS


class Threads:
    """Needs no lock: like the guard, each party announces itself and then looks for the other."""

    def __init__(self, bell: core.Bell, guard: ForkGuard) -> None:
        self._bell = bell
        self._guard = guard
        self._jobs: dict[core.Job, None] = {}
        self._deferred: dict[core.Job, None] = {}  # removed, with a thread that may not have left
        self._stuck_at: dict[core.Job, int] = {}  # the errand that it was on when a fork gave up
        self._forkers = Holders()  # while there are any, the gate is closed to new threads
        self._starters = Holders()
        self._closed_ns = 0

    def reset_in_child(self) -> None:
        """Discards, and joins nothing: the threads did not come along."""
        core.free_locks(self, self._jobs, self._deferred)
        for job in self._all():
            job.close()
        self._jobs, self._deferred, self._stuck_at = {}, {}, {}
        self._forkers, self._starters = Holders(), Holders()

    def _all(self) -> dict[core.Job, None]:
        return self._jobs.copy() | self._deferred.copy()  # in the order in which `remove` moves a job

    def add(self, name: str, step: Callable[[], int], due_ns: int) -> core.Job:
        """Makes a job, for `resume` to start. Its steps hold the guard shared, so they must not wait."""

        def guarded_step() -> int:
            if not self._guard.acquire_shared(core.now_ns() + SECOND_NS, job.signalled):
                return 0  # still due, for the next thread
            try:
                return step()
            except Exception as error:
                diagnostics.report_bug(name, error)
                job.watch(-1)
                return core.now_ns() + SECOND_NS
            finally:
                self._guard.release_shared()

        job = core.Job(name, guarded_step, due_ns)
        self._jobs[job] = None
        return job

    def remove(self, job: core.Job) -> None:
        """Signals the job's thread and defers the join."""
        if job in self._jobs:
            self._deferred[job] = None
            self._jobs.pop(job, None)
        job.signal()
        self._bell.ring()

    def resume(self) -> str | None:
        """Starts every job's thread unless a fork is under way. Returns why one could not start."""
        me = core.thread_key()
        failure = None
        self._starters.enter(me)
        try:
            for job in self._jobs.copy():
                try:
                    self._settle(job)
                except OSError as error:
                    failure = f"cannot start a thread: {describe(error)}"
                    diagnostics.report("thread-start", failure)
        finally:
            self._starters.leave(me)
            self._bell.ring()
        return failure

    def _settle(self, job: core.Job) -> None:
        # Whoever acts last looks again afterwards, so a start and a signal that cross end up right.
        done = None
        while (wanted := job in self._jobs and not self._forkers) != done:
            if wanted:
                job.start()
            elif done:
                job.signal()
                self._bell.ring()
            done = wanted

    def halt(self, deadline_ns: int) -> bool:
        """Steps 1 and 2 of a fork. False if a thread had not left by the deadline. Follow with `reopen`."""
        me = core.thread_key()
        self._give_jobs_a_turn(me, deadline_ns)
        self._forkers.enter(me)
        for job in self._jobs.copy():
            job.signal()
        self._bell.ring()
        if self._starters:
            wait_until(lambda: not self._starters.others(me), self._bell, deadline_ns)
        in_time = True
        for job in self._all():
            if job.wait_gone(0 if self._is_stuck(job) or job.key() == me else deadline_ns):
                self._forget(job)
            else:
                self._stuck_at[job] = job.errand()
                in_time = False
        return in_time

    def _give_jobs_a_turn(self, me: int, deadline_ns: int) -> None:
        now_ns = core.now_ns()
        if not self._forkers:
            self._closed_ns = now_ns
        elif me not in self._forkers and now_ns - self._closed_ns > _TURN_NS:
            closed_ns = self._closed_ns
            wait_until(
                lambda: not self._forkers or self._closed_ns != closed_ns,
                self._bell,
                (now_ns + deadline_ns) // 2,
            )
            self.resume()
            self._closed_ns = core.now_ns()

    def _forget(self, job: core.Job) -> None:
        """Its thread has gone."""
        self._stuck_at.pop(job, None)
        if job not in self._jobs:
            job.close()
            self._deferred.pop(job, None)

    def _is_stuck(self, job: core.Job) -> bool:
        """It is still on the errand that an earlier fork gave up on, so later forks do not wait again."""
        return self._stuck_at.get(job) == job.errand() != 0

    def stuck_keys(self) -> list[int]:
        return [job.key() for job in self._stuck_at.copy() if self._is_stuck(job)]

    def reopen(self) -> None:
        self._forkers.leave(core.thread_key())
        self._bell.ring()

    def remove_all(self) -> None:
        for job in self._jobs.copy():
            self.remove(job)

    def join_removed(self, deadline_ns: int) -> bool:
        """Never call this from a hook, or while holding the guard. With deadline 0 it only tidies up."""
        all_gone = True
        for job in self._deferred.copy():
            if job.wait_gone(0 if job.key() == core.thread_key() else deadline_ns):
                self._forget(job)
            else:
                all_gone = False
        return all_gone

    def count(self) -> int:
        return sum(not job.wait_gone(0) for job in self._all())
