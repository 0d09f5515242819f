"""Spans for producing and awaiting batches and compile jobs. Equal keys become an arrow between two spans."""

from __future__ import annotations

import os
import sys

from forksafe_prof._native import core
from forksafe_prof._spool import layout
from forksafe_prof._worker import signatures
from forksafe_prof._worker.integrations.torch import loader_names
from forksafe_prof._worker.integrations.torch.operators import operators
from forksafe_prof._worker.wrapping import CALLER_DEPTH, patch, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_LARGE_PRIME = 2**61 - 1
# By thread, while it is in the pool's `submit`: the compile job's number and key, once that has been sent.
_being_submitted: dict[int, tuple[int, str] | None] = {}


def _open(name: str, **args: object) -> core.span:
    return core.span(name, **args).__enter__()


def _close(opened: core.span | None, result: object = None) -> None:
    if opened:
        opened.__exit__()


def attach_loader(module: Any, on_new_role: Callable[[], None]) -> None:
    def before_fetcher() -> None:
        if sys._getframe(CALLER_DEPTH).f_code.co_name == "_worker_loop":
            operators.confine_to_batches()
            on_new_role()

    patch(module._BaseDataLoaderIter, "__next__", _before_wait, _close, reads=("self",))
    signatures.require_names(signatures.find(module._utils.worker, "_worker_loop"), "create_fetcher", "fetch")
    patch(module._DatasetKind, "create_fetcher", before_fetcher)
    for fetcher in (module._utils.fetch._MapDatasetFetcher, module._utils.fetch._IterableDatasetFetcher):
        patch(fetcher, "fetch", _before_fetch, _after_fetch)


def attach_batch_arrows(module: Any) -> None:
    """A batch is known by its worker's pid and its number. No argument has both, so variables are read."""
    kind = module._MultiProcessingDataLoaderIter
    signatures.require_names(signatures.find(module._utils.worker, "_worker_loop"), "idx")
    signatures.require_names(signatures.find(kind, "_try_put_index"), "_task_info")
    signatures.require_names(signatures.find(kind, "_shutdown_workers"), "_workers")
    signatures.require_names(signatures.find(kind, "_next_data"), "worker_id", "_rcvd_idx", "_get_data")
    # Up to torch 2.5, `_process_data` counts the batch as received. Later, its caller has done so.
    is_counted = "_rcvd_idx" not in signatures.names_used(signatures.find(kind, "_process_data"))

    def on_batch_in_turn(iterator: Any) -> None:
        if core.is_recording() and getattr(iterator, "_in_order", True):
            worker = sys._getframe(CALLER_DEPTH).f_locals["worker_id"]
            _take_batch(iterator, worker, iterator._rcvd_idx - is_counted)

    patch(kind, "_process_data", on_batch_in_turn, reads=("self",))
    patch(kind, "_get_data", lambda iterator: iterator, reads=("self",), on_return=_on_batch_arrived)


def _on_batch_arrived(iterator: Any, message: tuple[Any, object]) -> None:
    """With `in_order=False`, the program gets each batch as it arrives. Other messages come this way too."""
    if core.is_recording() and not getattr(iterator, "_in_order", True):
        number, batch = message
        if type(number) is int and type(batch).__name__ != "_IterableDatasetStopIteration":
            _take_batch(iterator, iterator._task_info[number][0], number)


def _take_batch(iterator: Any, worker: int, number: int) -> None:
    core.link(layout.TAKES, f"batch {iterator._workers[worker].pid} {number}")


def _before_wait(iterator: object) -> core.span:
    operators.safe_point()
    return _open("wait for batch", loader=loader_names.name_of(iterator))


def _before_fetch() -> tuple[core.span, str]:
    caller = sys._getframe(CALLER_DEPTH)
    if caller.f_code.co_name != "_worker_loop":
        return _open("produce batch"), ""
    operators.safe_point(for_batch=True)
    number = caller.f_locals.get("idx")
    return _open("produce batch", number=number), f"batch {os.getpid()} {number}"


def _after_fetch(token: tuple[core.span, str], batch: object) -> None:
    opened, key = token
    if key:
        core.link(layout.GIVES, key)
    _close(opened)
    if key:
        operators.pause()


def attach_compile_jobs(module: Any, on_new_role: Callable[[], None]) -> None:
    def before_compile(data: bytes) -> tuple[core.span, bytes]:
        # The pool can terminate a worker after one compile job, before a thread of ours has seen its name.
        on_new_role()
        return _open("compile job"), data

    patch(module.SubprocMain, "do_job", before_compile, _after_compile, reads=("data",))


def attach_compile_waits(module: Any) -> None:
    known = signatures.parameters(signatures.find(module, "_send_msg"))
    data = "job_data" if "job_data" in known else "data"  # renamed in torch 2.9
    patch(module, "_send_msg", _on_send, reads=("job_id", data))
    patch(module.SubprocPool, "submit", _before_submit, _on_submitted)


def _compile_key(data: bytes) -> str:
    """Before torch 2.14, a worker is not told a job's id. So use the pickled bytes; hash() is by process."""
    return f"job {int.from_bytes(data, 'little') % _LARGE_PRIME}"


def _after_compile(token: tuple[core.span, bytes], result: object) -> None:
    opened, data = token
    if core.is_recording():
        core.link(layout.GIVES, _compile_key(data))
    _close(opened)


def _before_submit() -> None:
    _being_submitted[core.thread_key()] = None


def _on_send(number: int, data: bytes) -> None:
    """The sidecar sends its results through the same function."""
    if data and core.thread_key() in _being_submitted:
        _being_submitted[core.thread_key()] = (number, _compile_key(data))
        core.instant(f"submit compile job {number}")


def _on_submitted(token: None, future: Any) -> None:
    sent = _being_submitted.pop(core.thread_key(), None)
    if future is None or sent is None:
        return
    number, key = sent

    def after_wait(opened: core.span, result: object) -> None:
        if future.done():
            core.link(layout.TAKES, key)
            vars(future).pop("result", None)
        _close(opened)

    future.result = wrap(future.result, lambda *args: _open("wait for compile job", job=number), after_wait)


def attach_compiler(module: Any) -> None:
    name = "run_command_line" if "run_command_line" in vars(module) else "_run_compile_cmd"  # from torch 2.5
    patch(module, name, _before_command, _close, reads=("cmd_line",))


def attach_older_compiler(module: Any) -> None:
    """Up to torch 2.6, some builds do not go through `cpp_builder`. In 2.4, that is most of them."""
    for name in vars(module).keys() & {"compile_file", "run_command_and_check"}:
        command = "cmd_" if "cmd_" in signatures.parameters(signatures.find(module, name)) else "cmd"
        patch(module, name, _before_command, _close, reads=(command,))


def _before_command(command: str | list[str]) -> core.span:
    line = command if isinstance(command, str) else " ".join(command)
    return _open(f"run {os.path.basename(line.split(maxsplit=1)[0])}", command=line)
