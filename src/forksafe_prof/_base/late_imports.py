"""Imports that are too heavy for every worker, and so are made while the program's threads run and fork.

A child that is forked halfway through an import inherits the module half made, and its lock held by a thread
that did not come along. It would wait for ever when it imports that module. The fork guard cannot prevent
that, since an import can outlast any deadline. So forks do not wait, and the child forgets the import: at
once if it was ours, and if it was the program's, only when we are about to import and may need the module.
"""

from __future__ import annotations

import _thread
import os
import sys
from _frozen_importlib import _module_locks  # type: ignore[attr-defined]  # weak references, by module name

from forksafe_prof._native import core

_open_blocks: set[late_imports] = set()
_lost_locks: dict[str, object] = {}  # the entries of `_module_locks` that other threads had at the last fork


class late_imports:
    """A block whose imports, direct or not, are safe beside forks by other threads."""

    @core.shielded_method
    def __enter__(self) -> None:
        _forget_lost_imports()
        self._process = core.process_key()
        self._thread = core.thread_key()
        self._owner = _thread.get_ident()  # as the import system names it, which under gevent is the greenlet
        # The block may be inside an import of the program's, which is not ours to undo.
        self._outer = {name for name, owner in _lock_owners().items() if owner == self._owner}
        core.thread_state_dict()[self] = _WhenFreed(self)
        _open_blocks.add(self)

    @core.shielded_method
    def __exit__(self, *exc_info: object) -> None:
        _open_blocks.discard(self)
        del core.thread_state_dict()[self]

    def is_lost(self) -> bool:
        """Whether a fork has left its thread behind."""
        return core.process_key() != self._process and core.thread_key() != self._thread

    def forget(self) -> None:
        """Undoes its unfinished imports, once."""
        if self not in _open_blocks:
            return
        _open_blocks.discard(self)
        for name, owner in _lock_owners().items():
            # One with no owner may be in the middle of being taken or released.
            if owner in (self._owner, None) and name not in self._outer:
                _forget(name)


class _WhenFreed:
    """A child frees the states of the threads that it has lost, and this object with them, before it runs any
    fork hook. A hook of ours would be too late: the program's earlier hooks may import."""

    def __init__(self, block: late_imports) -> None:
        self._block = block

    @core.shielded_method
    def __del__(self) -> None:
        if self._block.is_lost():
            core.free_locks(sys.modules, _module_locks, _open_blocks)
            self._block.forget()


def _note_lost_locks() -> None:
    """It cannot wait until they are in our way: by then a new thread may have their owner's id."""
    global _lost_locks
    if _module_locks:
        core.free_locks(_module_locks)
        me = _thread.get_ident()
        _lost_locks = {name: _module_locks.get(name) for name, owner in _lock_owners().items() if owner != me}


def _forget_lost_imports() -> None:
    for block in _open_blocks.copy():  # a fork from C frees no states
        if block.is_lost():
            block.forget()
    for name, lock in _lost_locks.items():
        if name.partition(".")[0] in sys.stdlib_module_names and lock and _module_locks.get(name) is lock:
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


os.register_at_fork(after_in_child=core.shielded(_note_lost_locks))
