"""Captures of operators, one after another, in a running training loop."""

import json
import random
from pathlib import Path
from typing import Any

from stress.pytorch.operator_audit import OperatorAudit, OperatorRequest
from stress.supervisor import Supervisor

KINDS = ("--duration", "--steps", "trace() around steps", "trace() on a thread")
# Freed blocks go back to the kernel, so that a use after free is a segfault and not silent.
_STRICT_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TOP_PAD_": "0"}
_OFF_STEPS_PER_CAPTURE = 30
_STEPS_ON_A_THREAD = 20  # more, since the block's edges cut steps


def operators(supervisor: Supervisor, seed: str, count: int, plant: str | None) -> None:
    result = _train(supervisor, {"seed": seed, "plant": plant}, count)
    supervisor.start_job("training", json.dumps({"seed": seed, "steps": result["steps"]}), mode="off")
    supervisor.finish_job()
    control = _result(supervisor)
    if result["checksum"] != control["checksum"]:
        supervisor.tally.miss("changed_results", f"{result} with captures, and {control} with FSPROF=0")
    supervisor.check_output()
    supervisor.check_leftovers()


def user_profiler(supervisor: Supervisor, seed: str, count: int, plant: str | None) -> None:
    orders = {"seed": seed, "plant": plant, "has_profiler": True}
    result = _train(
        supervisor, orders, count, KINETO_LOG_LEVEL="6"
    )  # the program's own profiler logs each start
    supervisor.tally.counts["user_profiles"] = result["profiles"]
    supervisor.tally.miss("missed_targets", "the program exported no profile", int(not result["profiles"]))
    for fault in result["faults"]:
        supervisor.tally.miss("changed_results", fault)
    supervisor.check_output()
    supervisor.check_leftovers()


def _result(supervisor: Supervisor) -> dict[str, Any]:
    path = supervisor.folder / "result"
    result = json.loads(path.read_text())
    path.unlink()
    return result


def _train(supervisor: Supervisor, orders: dict[str, Any], count: int, **env: str) -> dict[str, Any]:
    mode, rng = supervisor.tally.mode, random.Random(orders["seed"])
    if mode == "off":
        orders = orders | {"steps": count * _OFF_STEPS_PER_CAPTURE}
    else:
        supervisor.start_daemon()
    supervisor.start_job("training", json.dumps(orders), mode=mode, **_STRICT_MALLOC, **env)
    if mode != "off":
        trainer, kinds = supervisor.await_marker("warm"), []
        for number in range(count):
            kinds = kinds or rng.sample(KINDS, len(KINDS))
            kind, seconds, steps = kinds.pop(), rng.uniform(0.3, 0.7), rng.randint(1, 12)
            request = OperatorRequest(kind, seconds, steps, rng.random() < 0.3)
            path = supervisor.folder / f"window{number}.json"
            _capture_and_audit(supervisor, trainer, request, path, orders.get("has_profiler", False))
        supervisor.mark("leave")
    supervisor.finish_job()
    result = _result(supervisor)
    supervisor.tally.counts["steps"] = result["steps"]
    return result


def _capture_and_audit(
    supervisor: Supervisor, trainer: int, request: OperatorRequest, path: Path, may_give_way: bool
) -> None:
    supervisor.note_progress()
    stalls = supervisor.clock.stalls
    status = _capture(supervisor, trainer, request, path)
    # A duration can pass before the trainer gets a core, and a stall can outlast the profiler's deadlines.
    may_be_late = not supervisor.options.is_timed and (
        request.kind == "--duration" or supervisor.clock.stalls > stalls
    )
    # 3: a loader worker ended before it could join. 1: nobody was traced.
    if status not in (0, 3) and not (may_be_late and status == 1):
        supervisor.tally.miss("failed_captures", f"{path.name} ({request}): the command exited {status}")
    if OperatorAudit(request, supervisor.tally, may_give_way, may_be_late).run(path, trainer):
        path.unlink(missing_ok=True)


def _capture(supervisor: Supervisor, trainer: int, request: OperatorRequest, path: Path) -> int:
    """Returns the command's exit status, or 0 if the program took the capture itself."""
    if request.kind.startswith("trace()"):
        on_a_thread = "thread" in request.kind
        steps = request.steps + _STEPS_ON_A_THREAD * on_a_thread
        orders = {"path": str(path), "shapes": request.shapes, "steps": steps, "on_a_thread": on_a_thread}
        (supervisor.folder / "draft").write_text(json.dumps(orders))
        (supervisor.folder / "draft").rename(supervisor.folder / "request")
        supervisor.await_marker(f"{path.name}.done")
        return 0
    length = request.steps if request.kind == "--steps" else f"{request.seconds:.3f}"
    ops = "--record-shapes" if request.shapes else "--ops"
    cli = supervisor.fsprof("trace", "--pid", trainer, request.kind, length, ops, "-o", path)
    return supervisor.finish(cli)
