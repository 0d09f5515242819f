"""A lock between OS threads. gevent and eventlet replace the standard ones with locks between greenlets."""

from __future__ import annotations

from forksafe_prof._native import core
from forksafe_prof._worker.fork.guard import wait_until


class Lock:
    """Re-entrant, and always taken with a deadline."""

    def __init__(self) -> None:
        self._changed = core.FutexEvent()
        self._owner: dict[None, int] = {}  # setdefault is the atomic claim
        self._depth = 0

    def acquire(self, deadline_ns: int) -> bool:
        me = core.thread_key()
        if not wait_until(lambda: self._owner.setdefault(None, me) == me, self._changed, deadline_ns):
            return False
        self._depth += 1
        return True

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner.clear()
            self._changed.notify()

    def reset_in_child(self) -> None:
        core.free_locks(self._owner)
        if self._owner.get(None) != core.thread_key():
            self._owner, self._depth = {}, 0
