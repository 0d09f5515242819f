"""pytest-xdist: numbers its workers as it does, so `gw0` is `pytest worker 0`."""

from __future__ import annotations

import os
import sys

from forksafe_prof._worker.imports import ImportWatcher, module_globals
from forksafe_prof._worker.integrations.contract import Integration
from forksafe_prof._worker.wrapping import do_nothing, patch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

# The program of every worker. It tells one from its children, which inherit the variable with its name.
_PROGRAM = "import sys;exec(eval(sys.stdin.readline()))"
_CONFIG_MODULE = "_pytest.config"


class XdistIntegration(Integration):
    def __init__(self) -> None:
        self._role: str | None = None
        self._lacks_name = _PROGRAM in sys.orig_argv
        self._on_new_role: Callable[[], None] = do_nothing
        self._watcher = ImportWatcher({_CONFIG_MODULE: self._watch_name})

    def identify(self, program: str) -> None:
        if module_globals(_CONFIG_MODULE):  # a plugin, a conftest.py or a test has armed it
            self._read_name()

    def install(self, on_new_role: Callable[[], None]) -> None:
        self._on_new_role = on_new_role
        if self._lacks_name:
            self._watcher.install()

    def uninstall(self) -> None:
        self._watcher.uninstall()

    def reset_in_child(self) -> None:
        self._role, self._lacks_name = None, False

    def role(self, so_far: str | None) -> str | None:
        return so_far or self._role

    def _watch_name(self, config: ModuleType) -> None:
        """A worker sets the variable just before it prepares pytest's config."""
        self._watcher.uninstall()
        if "_prepareconfig" in vars(config):
            patch(config, "_prepareconfig", self._announce_name)

    def _announce_name(self) -> None:
        if self._lacks_name:
            self._read_name()
            self._on_new_role()

    def _read_name(self) -> None:
        if self._lacks_name and (name := os.environ.get("PYTEST_XDIST_WORKER")):
            self._role, self._lacks_name = f"pytest worker {name.removeprefix('gw')}", False
