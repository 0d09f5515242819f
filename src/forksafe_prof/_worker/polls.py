"""Python code that a collector wants run now and then. It has no thread: the monitor gets it run."""

from __future__ import annotations

from forksafe_prof._base import diagnostics
from forksafe_prof._base.units import NEVER_NS, SECOND_NS
from forksafe_prof._native import core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Polls:
    """Used under the worker's lock and the fork guard, so a poll must not wait.

    None runs while the program is idle, since then nothing changes. Any may run earlier than it asked.
    """

    def __init__(self) -> None:
        self._polls: list[Callable[[], int | None]] = []

    def reset_in_child(self) -> None:
        self._polls = []

    def add(self, poll: Callable[[], int | None], due_ns: int) -> None:
        """`poll` returns when it is next due, or None once it has finished."""
        self._polls.append(poll)
        core.call_work_by(due_ns)

    def run(self) -> int:
        """Returns when to call again."""
        earliest_ns = NEVER_NS
        for poll in self._polls.copy():
            try:
                due_ns = poll()
            except Exception as error:
                diagnostics.report_bug("a poll", error)
                due_ns = core.now_ns() + SECOND_NS
            if due_ns is not None:
                earliest_ns = min(earliest_ns, due_ns)
            elif poll in self._polls:  # unless this is a child that was forked meanwhile
                self._polls.remove(poll)
        return earliest_ns
