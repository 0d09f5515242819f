"""A GPU's time by operator, span, module and line."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

from forksafe_prof._report import model
from forksafe_prof._report.frames import Function
from forksafe_prof._report.gpu_time.callers import callers_of
from forksafe_prof._report.gpu_time.launches import NONE, launches_of
from forksafe_prof._report.model import Device, Job
from forksafe_prof._report.modules import modules_of
from forksafe_prof._report.rows import Rows
from forksafe_prof._report.sources import source_of
from forksafe_prof._report.stacks import Stack

# By table: the row for the work that has none.
_REST = {
    "by_operator": Function("(no operator)"),
    "by_span": Function("(no span)"),
    "by_module": Function("(no module)"),
    "by_line": Function("(unknown)"),
}
_BACKWARD = Function("(backward)")  # no module calls it, and a trace may not tell its line


@dataclass(slots=True)
class _Work:
    kernel_ns: float = 0
    copy_ns: float = 0
    near_ns: float = 0


def describe_causes(job: Job, device: Device, count: int, with_source: bool) -> dict[str, Any]:
    """A table is empty if the trace has nothing of its kind."""
    found = _add_up(job, device)
    chosen = {
        table: _largest(found[table], count) if len(found[table].keys() - {rest, _BACKWARD}) else []
        for table, rest in _REST.items()
    }
    owner = device.owner
    has_lines = owner is not None and (
        owner.source == model.OPERATORS or any(t.states for t in owner.threads)
    )
    texts = source_of(chosen["by_line"], [owner]) if owner and has_lines and with_source else {}

    def row(table: str, cause: Function) -> dict[str, Any]:
        work = found[table][cause]
        times = {"name": cause.name, "time_s": work.kernel_ns / 1e9, "copy_s": work.copy_ns / 1e9}
        if table == "by_module":
            return times | {"class": cause.file or None}
        if table == "by_line":
            return times | cause._asdict() | {"near_s": work.near_ns / 1e9, "source": texts.get(cause)}
        return times

    return {table: [row(table, cause) for cause in causes] for table, causes in chosen.items()} | {
        "has_lines": has_lines,
        "lines_are_sampled": bool(owner and owner.source == model.SAMPLES),
    }


def _add_up(job: Job, device: Device) -> dict[str, dict[Function, _Work]]:
    found: dict[str, dict[Function, _Work]] = {table: defaultdict(_Work) for table in _REST}
    functions, places_in = job.stacks.functions, cache(_places_in)
    launches = Rows(job.store, launches_of(job, device))
    owner = device.owner and (device.owner.whole or device.owner)
    for launch, stack, share, is_near in callers_of(job, owner, launches):
        names = (None if number == NONE else functions[number] for number in (launch.operator, launch.span))
        module, line = places_in(stack) if stack else (None, None)
        module = None if is_near else module  # its table has no mark for a guess
        is_near = is_near and line is not None
        # With neither an operator nor a stack to say so, it may be any native thread's.
        is_backward = launch.is_backward and (launch.operator != NONE or stack is not None)
        places = (_BACKWARD, line or _BACKWARD) if is_backward else (module, line)
        for table, cause in zip(_REST, (*names, *places), strict=True):
            work, ns = found[table][cause or _REST[table]], launch.work_ns * share
            work.kernel_ns += ns * (not launch.is_copy)
            work.copy_ns += ns * launch.is_copy
            work.near_ns += ns * is_near
    return found


def _places_in(stack: Stack) -> tuple[Function | None, Function | None]:
    """The innermost module, and the innermost line outside torch: a model's, whoever wrote that."""
    lines = [function for function in stack.functions() if function.file and not function.is_torch()]
    return next(reversed(list(modules_of(stack))), None), next(reversed(lines), None)


def _largest(found: dict[Function, _Work], count: int) -> list[Function]:
    """Copies count towards a place in the table, but its order is that of the kernels' time."""
    chosen = sorted(found, key=lambda cause: -found[cause].kernel_ns - found[cause].copy_ns)[:count]
    return sorted(chosen, key=lambda cause: -found[cause].kernel_ns)
