"""Attaches each feature when the program imports its part of torch. One that fails is named and left out."""

from __future__ import annotations

import sys

from forksafe_prof._base import diagnostics
from forksafe_prof._base.errors import describe
from forksafe_prof._native import core
from forksafe_prof._spool.collector_states import OK
from forksafe_prof._spool.gpu_reasons import TORCH_PROFILER
from forksafe_prof._worker import signatures
from forksafe_prof._worker.collectors.gpu.session import session as gpu
from forksafe_prof._worker.imports import ImportWatcher
from forksafe_prof._worker.integrations.contract import Integration
from forksafe_prof._worker.integrations.torch import handoffs, loader_names, nvtx, optimizers
from forksafe_prof._worker.integrations.torch.neighbours import is_profiler_under_way
from forksafe_prof._worker.integrations.torch.operators import Ops, operators
from forksafe_prof._worker.integrations.torch.roles import roles
from forksafe_prof._worker.wrapping import do_nothing, patch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from forksafe_prof._base.fields import Fields

_GIVING_WAY = "giving way to torch.profiler"
_BESIDE_COMPILER = "operators beside torch.compile"
_BESIDE_RPC = "operators beside RPC"
# Without any one of these, our use of torch's profiler could crash the program or change what it does.
_NEEDED_FOR_OPERATORS = (_GIVING_WAY, _BESIDE_COMPILER, _BESIDE_RPC)


def _attach_kineto(module: Any) -> None:
    def release_cupti() -> None:
        gpu.give_way(TORCH_PROFILER)

    def allow_cupti() -> None:
        core.gpu_expect_idle_kineto()
        gpu.stop_giving_way()

    # Kineto takes CUPTI here, at the start of its warm-up, whatever activities it was asked for.
    patch(module, "_prepare_profiler", release_cupti)
    patch(module, "_run_on_profiler_stop", allow_cupti)
    if core.gpu_has_driver() and is_profiler_under_way(module):
        gpu.give_way_without_waiting(TORCH_PROFILER)


def _attach_low_level_profiler(module: Any) -> None:
    patch(module, "_enable_profiler", operators.give_way)
    patch(module, "_run_on_profiler_stop", None, operators.after_user_profiler)


def _attach_legacy_profiler(module: Any) -> None:
    patch(module, "_enable_profiler_legacy", operators.give_way)


def _attach_profiler(module: Any) -> None:
    def forget(profiler: object, result: object) -> None:
        operators.user_profilers.remove(profiler)

    patch(module.profile, "__init__", operators.expect_user_profiler, reads=("self",))
    patch(module.profile, "start", operators.expect_user_profiler, reads=("self",))
    patch(module.profile, "stop", lambda it: it, forget, reads=("self",))


def _attach_fake_tensors(module: Any) -> None:
    for name in ("__init__", "__enter__"):
        patch(module.FakeTensorMode, name, operators.before_fake_tensors)


def _attach_rpc(module: Any) -> None:
    def refuse() -> None:
        operators.refuse("it uses torch.distributed.rpc, which would take our profiler for the program's")

    patch(module, "_init_rpc_states", refuse)
    if module._is_current_rpc_agent_set():
        refuse()


def _attach_dynamo(torch: Any) -> None:
    core.shield_from_compiler(signatures.find(torch._C._dynamo.eval_frame, "set_eval_frame"))


class TorchIntegration(Integration):
    """What it has attached stays for the life of the process: removing it would make Dynamo recompile."""

    collectors = (Ops,)

    def __init__(self) -> None:
        self._on_new_role: Callable[[], None] = do_nothing
        self._faults: dict[str, str] = {}
        self._is_late = False  # torch was imported before we began to watch for it
        self._state = ""  # for `collectors.torch`; empty until torch is imported
        # By module, and then by the feature's name for messages: what to do once the module is imported.
        features: dict[str, dict[str, Callable[[Any], None]]] = {
            "torch.autograd.profiler": {
                "sharing CUPTI with torch.profiler": _attach_kineto,
                _GIVING_WAY: _attach_low_level_profiler,
            },
            "torch.profiler.profiler": {_GIVING_WAY: _attach_profiler},
            "torch.autograd.profiler_legacy": {_GIVING_WAY: _attach_legacy_profiler},
            "torch._subclasses.fake_tensor": {_BESIDE_COMPILER: _attach_fake_tensors},
            "torch.distributed.rpc.api": {_BESIDE_RPC: _attach_rpc},
            "torch.optim.optimizer": {"optimizer steps": optimizers.attach},
            "torch.utils.data.dataloader": {
                "batches": lambda module: handoffs.attach_loader(module, self._on_new_role),
                "loaders' names": loader_names.attach,
                "batch arrows": handoffs.attach_batch_arrows,
            },
            "torch.distributed.distributed_c10d": {"ranks": self._attach_ranks},
            "torch._inductor.compile_worker.subproc_pool": {
                "compile jobs": lambda module: handoffs.attach_compile_jobs(module, self._on_new_role),
                "waits for compile jobs": handoffs.attach_compile_waits,
            },
            "torch._inductor.cpp_builder": {"compiler runs": handoffs.attach_compiler},
            "torch._inductor.codecache": {"compiler runs": handoffs.attach_older_compiler},
            "torch.cuda.nvtx": {"NVTX ranges": nvtx.attach},
            "torch": {
                "roles": self._note_import,
                "staying out of Dynamo": _attach_dynamo,
                "operators": self._attach_operators,
            },
        }
        self._watcher = ImportWatcher({name: self._reporting_faults(features[name]) for name in features})

    def identify(self, program: str) -> None:
        roles.read_environment(program)

    def install(self, on_new_role: Callable[[], None]) -> None:
        self._on_new_role = on_new_role
        self._is_late = "torch" in sys.modules
        self._watcher.install_if_present()

    def poll(self) -> None:
        """For a torch that came onto the path after arming."""
        if "torch" in sys.modules:
            self._is_late = self._is_late or not self._watcher.is_installed
            self._watcher.install()

    def uninstall(self) -> None:
        self._watcher.uninstall()

    def role(self, so_far: str | None) -> str | None:
        return roles.role(so_far) or so_far

    def facts(self) -> Fields:
        return roles.facts() | ({"collector.torch": self._state} if self._state else {})

    def at_safe_point(self) -> None:
        operators.safe_point()

    def at_step(self) -> None:
        operators.at_step()

    def pause(self) -> None:
        operators.pause()

    def reset_in_child(self) -> None:
        roles.reset_in_child()
        nvtx.reset_in_child()
        operators.reset_in_child()

    def _reporting_faults(self, features: dict[str, Callable[[Any], None]]) -> Callable[[Any], None]:
        def attach_each(module: Any) -> None:
            for feature, attach in features.items():
                try:
                    attach(module)
                except Exception as error:
                    core.pass_on_if_sent(error)
                    self._leave_out(feature, f"this torch does not support {feature} ({describe(error)})")
            self._state = "; ".join(self._faults.values()) or OK

        return attach_each

    def _leave_out(self, feature: str, reason: str) -> None:
        self._faults[feature] = reason
        diagnostics.report("torch", "; ".join(self._faults.values()))
        if feature in _NEEDED_FOR_OPERATORS:
            operators.refuse(reason)

    def _note_import(self, torch: Any) -> None:
        roles.note_import()
        self._on_new_role()

    def _attach_operators(self, torch: Any) -> None:
        operators.attach(torch, self._is_late)
        if not self._is_late:
            operators.safe_point()

    def _attach_ranks(self, module: Any) -> None:
        def on_group(group: object) -> None:
            roles.note_process_group(group)
            self._on_new_role()

        patch(module, "_update_default_pg", on_group, reads=("pg",))
        roles.note_earlier_process_group(module._world.default_pg)
