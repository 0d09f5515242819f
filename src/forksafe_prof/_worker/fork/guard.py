"""The reader/writer fork guard.

It has no inner lock that a fork could leave held in the child. A reader and a writer each write their
thread's key down and then look for the other's, so when two arrive together, at least one sees the other.
"""

from __future__ import annotations

from forksafe_prof._native import core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class DepthByThread(dict[int, int]):
    """How deep each OS thread is in something re-entrant. A thread changes only its own entry."""

    def enter(self, key: int) -> None:
        self[key] = self.get(key, 0) + 1

    def leave(self, key: int) -> None:
        depth = self.get(key, 0)
        if depth > 1:
            self[key] = depth - 1
        elif depth:
            del self[key]

    def others(self, key: int) -> set[int]:
        return self.copy().keys() - {key}


def wait_until(condition: Callable[[], object], changed: core.FutexEvent, deadline_ns: int) -> bool:
    """Whoever makes `condition` true notifies `changed` afterwards. False at the deadline."""
    while True:
        seen = changed.count()
        if condition():
            return True
        if not changed.wait(seen, deadline_ns):
            return False


class ForkGuard:
    """Held shared around work that a fork must not cut in half, and exclusively by the fork.

    Two forks do not wait for each other: each child rebuilds everything, so they have nothing to protect.
    """

    def __init__(self, changed: core.FutexEvent) -> None:
        self._changed = changed
        self._readers = DepthByThread()
        self._writers = DepthByThread()

    def acquire_shared(self, deadline_ns: int) -> bool:
        """False, holding nothing, past the deadline."""
        me = core.thread_key()
        if me in self._readers or me in self._writers:
            self._readers.enter(me)
            return True
        while True:
            seen = self._changed.count()
            if not self._writers:
                self._readers.enter(me)
                if not self._writers:
                    return True
                self.release_shared()  # writers go first
            if not self._changed.wait(seen, deadline_ns):
                return False

    def force_shared(self) -> None:
        """For a reader that goes ahead past its deadline. Later forks still wait for it."""
        self._readers.enter(core.thread_key())

    def release_shared(self) -> None:
        self._readers.leave(core.thread_key())
        if self._writers:
            self._changed.notify()

    def acquire_exclusive(self, deadline_ns: int, excused: int = 0) -> bool:
        """False if other readers than the thread `excused` remain at the deadline. Release it either way."""
        me = core.thread_key()
        self._writers.enter(me)
        return not self._readers or wait_until(
            lambda: not self._readers.others(me) - {excused}, self._changed, deadline_ns
        )

    def release_exclusive(self) -> None:
        self._writers.leave(core.thread_key())
        self._changed.notify()

    def reset_in_child(self) -> None:
        """Only the forking thread came along. If it was inside a guarded block, it still is."""
        me = core.thread_key()
        core.free_locks(self._readers)
        self._readers = DepthByThread({me: self._readers[me]} if me in self._readers else {})
        self._writers = DepthByThread()
