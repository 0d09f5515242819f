"""This process's one fork protocol, its registration with Python, and `fork_guard()`."""

from __future__ import annotations

import atexit
import os

from forksafe_prof._base import diagnostics
from forksafe_prof._base.settings import is_switched_off
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._worker import checks
from forksafe_prof._worker.fork.guard import DepthByThread
from forksafe_prof._worker.fork.protocol import ForkProtocol

protocol = ForkProtocol(core.FutexEvent())


def install() -> None:
    """Hooks cannot be unregistered, so this does its work once. Call it shielded, or Ctrl-C could cut it."""
    if core.install_hooks(
        os.register_at_fork,
        protocol.before,
        protocol.after_in_parent,
        protocol.after_in_child,
        protocol.resume,
    ):
        core.leave_for_namespace_calls(protocol.restart_threads)
        atexit.register(core.shielded(protocol.at_exit))


class fork_guard:
    """Forks by other threads wait, up to the fork deadline, until this block ends."""

    def __init__(self) -> None:
        self._entries = DepthByThread()

    @core.shielded_method
    def __enter__(self) -> None:
        if not core.hooks_are_installed() and not (is_switched_off() or checks.ARMING_FAULT):
            install()
        # A fork waits for the guard until its deadline, and then has the fork itself to do.
        if not protocol.guard.acquire_shared(core.now_ns() + protocol.deadline_ns + 2 * SECOND_NS):
            protocol.guard.force_shared()
            diagnostics.report("guard-overrun", "a fork_guard() block began while a fork was stuck under way")
        self._entries.enter(core.thread_key())

    @core.shielded_method
    def __exit__(self, *exc_info: object) -> None:
        self._entries.leave(core.thread_key())
        protocol.guard.release_shared()

    @core.shielded_method
    def __del__(self) -> None:
        # On 3.14, Ctrl-C can come after __enter__ and before the block, and then __exit__ is never called.
        entries = getattr(self, "_entries", None)
        while entries and core.thread_key() in entries:
            self.__exit__()
