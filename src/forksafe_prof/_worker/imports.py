"""Calls back when the program has imported a module, whether before or after arming."""

from __future__ import annotations

import sys

from forksafe_prof._worker.wrapping import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec, PathFinder
    from types import ModuleType
    from typing import Any
else:  # the same class, without importing importlib
    from _frozen_importlib_external import PathFinder


def module_globals(name: str) -> dict[str, Any]:
    """Empty unless the program has loaded it. Plain attribute access would load a LazyLoader's module."""
    module = sys.modules.get(name)
    if not issubclass(type(module), type(sys)) or type(module).__name__ == "_LazyModule":
        return {}
    found: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return found


class ImportWatcher:
    """A finder on sys.meta_path that only observes. Each callback runs once, on the thread that imported."""

    def __init__(self, callbacks: dict[str, Callable[[ModuleType], None]]) -> None:
        self._pending = callbacks
        self._packages = {name.partition(".")[0] for name in callbacks}

    @property
    def is_installed(self) -> bool:
        return self in sys.meta_path

    def install(self) -> None:
        if not self.is_installed:
            sys.meta_path.insert(0, self)
        self._notify_loaded()

    def install_if_present(self) -> None:
        """The program can see the finder, so it is added only where one of the packages is installed."""
        try:
            is_present = self._is_loaded() or any(map(PathFinder.find_spec, self._packages))
        except OSError:  # no descriptor is free; `install_if_loaded` notices a later import
            return
        if is_present:
            self.install()

    def install_if_loaded(self) -> None:
        """For a package that came onto the path after arming."""
        if self._is_loaded():
            self.install()

    def _is_loaded(self) -> bool:
        return any(name in sys.modules for name in self._packages)

    def uninstall(self) -> None:
        # Make a new list: another thread may be halfway through this one, and would skip a finder.
        if self.is_installed:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def _notify_loaded(self) -> None:
        """For modules that are there already, or that a finder ahead of this one has loaded."""
        for name in self._pending.copy():
            spec = module_globals(name).get("__spec__")
            if spec and not getattr(spec, "_initializing", False):
                self._notify(name, sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._pending:
            return None
        finders = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                self._observe(name, spec.loader)
                return spec
        return None

    def _observe(self, name: str, loader: Any) -> None:
        def restore(module: ModuleType, result: None) -> None:
            vars(loader).pop("exec_module", None)

        def loaded(module: ModuleType, result: None) -> None:
            self._notify(name, module)

        # On the instance, so that the module keeps the very loader that it would have had.
        is_instance = hasattr(loader, "__dict__") and not isinstance(loader, type)
        if is_instance and hasattr(loader, "exec_module") and "exec_module" not in vars(loader):
            loader.exec_module = wrap(loader.exec_module, lambda module: module, restore, on_return=loaded)

    def _notify(self, name: str, module: ModuleType) -> None:
        if callback := self._pending.pop(name, None):
            callback(module)
