"""Captures of operators, one after another, in a running training loop."""

import json
import random
from pathlib import Path
from typing import Any

from stress.arena import Arena
from stress.pytorch.operator_audit import Request, audit

KINDS = ("--duration", "--steps", "trace() around steps", "trace() on a thread")
_IMPORT_S = 30
# Freed blocks go back to the kernel, so that a use after free is a segfault and not silent.
_STRICT_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TOP_PAD_": "0"}
_OFF_STEPS_PER_CAPTURE = 30


def operators(arena: Arena, seed: str, count: int, plant: str | None) -> None:
    result = _train(arena, {"seed": seed, "plant": plant}, count)
    arena.start_job("training", json.dumps({"seed": seed, "steps": result["steps"]}), mode="off")
    arena.finish_job(_IMPORT_S)
    control = _result(arena)
    if result["checksum"] != control["checksum"]:
        arena.tally.miss("changed_results", f"{result} with captures, and {control} with FSPROF=0")
    arena.check_output()
    arena.check_leftovers()


def user_profiler(arena: Arena, seed: str, count: int, plant: str | None) -> None:
    orders = {"seed": seed, "plant": plant, "has_profiler": True}
    result = _train(arena, orders, count, KINETO_LOG_LEVEL="6")  # the program's own profiler logs each start
    arena.tally.counts["user_profiles"] = result["profiles"]
    arena.tally.miss("missed_targets", "the program exported no profile", int(not result["profiles"]))
    for fault in result["faults"]:
        arena.tally.miss("changed_results", fault)
    arena.check_output()
    arena.check_leftovers()


def _result(arena: Arena) -> dict[str, Any]:
    path = arena.folder / "result"
    result = json.loads(path.read_text())
    path.unlink()
    return result


def _train(arena: Arena, orders: dict[str, Any], count: int, **env: str) -> dict[str, Any]:
    mode, dice = arena.tally.mode, random.Random(orders["seed"])
    if mode == "off":
        orders = orders | {"steps": count * _OFF_STEPS_PER_CAPTURE}
    else:
        arena.start_daemon()
    arena.start_job("training", json.dumps(orders), mode=mode, **_STRICT_MALLOC, **env)
    arena.note_progress(_IMPORT_S)
    if mode != "off":
        trainer, deck = arena.await_marker("warm"), []
        for number in range(count):
            deck = deck or dice.sample(KINDS, len(KINDS))
            request = Request(deck.pop(), dice.uniform(0.3, 0.7), dice.randint(1, 12), dice.random() < 0.3)
            path = arena.folder / f"window{number}.json"
            arena.note_progress()
            _capture(arena, trainer, request, path)
            if audit(path, trainer, request, orders.get("has_profiler", False), arena.tally):
                path.unlink()
        arena.mark("leave")
    arena.finish_job()
    result = _result(arena)
    arena.tally.counts["steps"] = result["steps"]
    return result


def _capture(arena: Arena, trainer: int, request: Request, path: Path) -> None:
    if request.kind.startswith("trace()"):
        orders = {"path": str(path), "shapes": request.shapes}
        orders |= {"steps": request.steps} if "steps" in request.kind else {"seconds": request.seconds}
        (arena.folder / "draft").write_text(json.dumps(orders))
        (arena.folder / "draft").rename(arena.folder / "request")
        arena.await_marker(f"{path.name}.done")
        return
    length = request.steps if request.kind == "--steps" else f"{request.seconds:.3f}"
    ops = "--record-shapes" if request.shapes else "--ops"
    status = arena.finish(arena.fsprof("trace", "--pid", trainer, request.kind, length, ops, "-o", path))
    if status not in (0, 3):  # 3: a loader worker ended before it could join
        arena.tally.miss("failed_captures", f"{path.name} ({request}): the command exited {status}")
