"""Imports that are too heavy for every worker, and so are made while the program's threads run and fork.

A child that is forked halfway through an import inherits the module half made, and its lock held by a thread
that did not come along. It would wait for ever when it imports that module. The fork guard cannot prevent
that, since an import can outlast any deadline. So forks do not wait, and the child forgets the import: at
once if it was ours, and otherwise only when we are about to import and may need the module.
"""

from __future__ import annotations

import _thread
import os
import sys
from _frozen_importlib import _module_locks  # type: ignore[attr-defined]  # weak references, by module name

from forksafe_prof._native import core

_lost_locks: dict[str, tuple[object, int]] = {}  # by module name: its entry in `_module_locks`, and its owner


class late_imports:
    """A block whose imports, direct or not, are safe beside forks by other threads."""

    def __enter__(self) -> None:
        _forget_lost_imports()
        # Not a fork hook: the program's earlier hooks would run before it, and may import. A child frees the
        # states of the threads that it has lost before it runs any hook, and this object with them.
        core.thread_state_dict()[self] = _UnfinishedImports()

    def __exit__(self, *exc_info: object) -> None:
        core.thread_state_dict().pop(self).is_over = True


class _UnfinishedImports:
    """Those of the thread that makes it. They are forgotten if it is freed before it is marked as over."""

    is_over = True

    def __init__(self) -> None:
        self._thread = core.thread_key()
        self._owner = _thread.get_ident()  # as the import system names it, which under gevent is the greenlet
        # The block may be inside an import of the program's, which is not ours to undo.
        self._outer = {name for name, owner in _lock_owners().items() if owner == self._owner}
        self.is_over = False

    @core.shielded_method
    def __del__(self) -> None:
        if self.is_over or core.thread_key() == self._thread:
            return
        core.free_locks(sys.modules, _module_locks)
        for name, owner in _lock_owners().items():
            # One with no owner may be in the middle of being taken or released.
            if owner in (self._owner, None) and name not in self._outer:
                _forget(name)


def _note_lost_locks() -> None:
    """Those that our imports could need, and whose thread does not exist."""
    if not _module_locks or _thread.get_ident() != core.thread_key():  # gevent's owners are not threads
        return
    held = {
        name: (_module_locks.get(name), owner)
        for name, owner in _lock_owners().items()
        if owner and owner != _thread.get_ident() and _may_be_needed(name)
    }
    if held:
        living = set(sys._current_frames())  # afterwards, so that it has any thread that is still importing
        _lost_locks.update({name: lock for name, lock in held.items() if lock[1] not in living})


def _may_be_needed(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names or name.startswith("forksafe_prof.")


@core.shielded
def _forget_lost_imports() -> None:
    _note_lost_locks()  # a fork from C runs no hook, and frees no state
    for name, lock in _lost_locks.copy().items():
        # The same lock with the same owner. A thread that has ended normally has released its own.
        if _lost_locks.pop(name, None) and lock == (_module_locks.get(name), _lock_owners().get(name)):
            _forget(name)


def _lock_owners() -> dict[str, int | None]:
    return {name: getattr(weak(), "owner", None) for name, weak in _module_locks.copy().items()}


def _forget(name: str) -> None:
    _module_locks.pop(name, None)
    module = sys.modules.get(name)
    if module is None or getattr(getattr(module, "__spec__", None), "_initializing", False):
        # Its submodules go too. They may refer to it, and would not become attributes of its next copy.
        for loaded, found in sys.modules.copy().items():
            if found is not None and f"{loaded}.".startswith(f"{name}."):
                sys.modules.pop(loaded, None)
        return
    # It is whole, so the program may be using it. Only the import's last step can be missing.
    package, _, attribute = name.rpartition(".")
    if package in sys.modules:
        vars(sys.modules[package]).setdefault(attribute, module)


# At once, because the child's first new thread gets a lost one's id.
os.register_at_fork(after_in_child=core.shielded(_note_lost_locks))
