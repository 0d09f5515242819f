"""What a process is in a PyTorch job. Our threads ask for the role, so finding it only reads attributes."""

from __future__ import annotations

import os
import sys

from forksafe_prof._worker.imports import module_globals
from forksafe_prof._worker.integrations.torch import loader_names
from forksafe_prof._worker.rank import rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from forksafe_prof._base.fields import Fields

_KINETO_VARIABLE = "KINETO_USE_DAEMON"
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_SIDECAR = "compile_worker/__main__.py"
# Where a process of the compile pool notes its parent: from torch 2.8, and before that.
_POOL_MODULES = ("torch._inductor.compile_worker.utils", "torch._inductor.compile_worker.watchdog")
_DISTRIBUTED = "torch.distributed.distributed_c10d"
_LOADER = "torch.utils.data._utils.worker"


def _loader() -> Any:
    return module_globals(_LOADER).get("_worker_info")


class TorchRoles:
    """Tells launchers, ranks, DataLoader workers and compile workers apart."""

    def __init__(self) -> None:
        self._is_forked = False
        self._inherited_loader: object = None
        self._loader_role = ""  # kept, since torch 2.14 forgets the worker's number as it ends
        self._imported_torch = False  # in this process, and not before a fork
        self._has_kineto_variable = False
        # For hooks that attach only after a fork, because torch was not on the path at arming.
        self._inherited_torch, self._inherited_group_id = False, 0

    def read_environment(self, program: str) -> None:
        rank.is_launcher = program in _LAUNCHERS
        self._has_kineto_variable = _KINETO_VARIABLE in os.environ
        number, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        if number.isdecimal() and world_size.isdecimal():
            rank.claim(number, world_size)

    def note_import(self) -> None:
        self._imported_torch = not self._inherited_torch
        self._has_kineto_variable = _KINETO_VARIABLE in os.environ

    def facts(self) -> Fields:
        """With both flags, Kineto polls Dynolog from this process. Our daemon goes by that."""
        flags = {"imported_torch": self._imported_torch, "kineto_variable": self._has_kineto_variable}
        return {name: "1" for name, is_set in flags.items() if is_set}

    def note_process_group(self, group: Any) -> None:
        """The group overrides the environment: mp.spawn and some other launchers set no RANK."""
        if hasattr(group, "rank"):
            rank.join(str(group.rank()), str(group.size()), group.name())

    def note_earlier_process_group(self, group: Any) -> None:
        """One that was joined before our hook attached. If the parent joined it, we only serve that rank."""
        if id(group) != self._inherited_group_id:
            self.note_process_group(group)
        elif hasattr(group, "rank"):
            rank.number = str(group.rank())

    def reset_in_child(self) -> None:
        self._is_forked = True
        self._inherited_loader, self._loader_role = _loader(), ""
        self._imported_torch, self._inherited_torch = False, bool(module_globals("torch"))
        self._inherited_group_id = id(getattr(module_globals(_DISTRIBUTED).get("_world"), "default_pg", None))

    def role(self, multiprocessing_name: str | None) -> str | None:
        service = self.service(multiprocessing_name)
        return f"rank {rank.number} / {service}" if service and rank.number else service

    def service(self, multiprocessing_name: str | None = None) -> str | None:
        """The role of a process that loads or compiles for a trainer, without the rank."""
        loader = _loader()
        if loader is not None and loader is not self._inherited_loader:
            name = loader_names.name_in_worker()
            self._loader_role = f"loader {loader.id} ({name})" if name else f"loader {loader.id}"
        if self._loader_role:
            return self._loader_role
        argv = getattr(sys, "argv", None) or [""]
        in_pool = any(module_globals(name).get("_original_parent") for name in _POOL_MODULES)
        if not in_pool and not str(argv[0]).endswith(_SIDECAR):
            return None
        number = (multiprocessing_name or "").rpartition("-")[2]
        if not number.isdecimal():
            return "compile worker" if self._is_forked else "compile sidecar"
        # The pool ends idle workers and forks new ones, which multiprocessing numbers on from the last. Wrap
        # around at the pool's size, so that the new ones have the same names.
        sizes = [word.partition("=")[2] for word in argv if str(word).startswith("--workers=")]
        size = int(sizes[0]) if sizes and sizes[0].isdecimal() else 0
        return f"compile worker {(int(number) - 1) % size if size else int(number) - 1}"


roles = TorchRoles()
