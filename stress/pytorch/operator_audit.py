"""Holds a trace of the training loop against what was asked for."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stress.tally import Tally

# What each step of the loop runs: forward through two layers, and back.
_PER_STEP = {"aten::addmm": 2, "AddmmBackward0": 2}

Event = dict[str, Any]


class Request(NamedTuple):
    kind: str
    seconds: float
    steps: int
    shapes: bool


def audit(path: Path, trainer: int, request: Request, may_give_way: bool, tally: Tally) -> bool:
    """True if nothing is amiss."""
    faults = list(_faults(path, trainer, request, may_give_way, tally))
    for kind, why in faults:
        tally.miss(kind, f"{path.name} ({request}): {why}")
    return not faults


def _faults(
    path: Path, trainer: int, request: Request, may_give_way: bool, tally: Tally
) -> Iterator[tuple[str, str]]:
    if not path.exists():
        yield "failed_captures", "there is no trace"
        return
    tally.counts["captures"] += 1
    trace = json.loads(path.read_bytes())
    process = next((p for p in trace["fsprof"]["processes"] if p["os_pid"] == trainer), None)
    if not process or process["outcome"] != "traced":
        yield "failed_captures", f"the trainer was not traced: {process}"
        return
    events = [event for event in trace["traceEvents"] if event["pid"] == process["pid"]]
    operators = [event for event in events if event.get("cat") == "cpu_op"]
    steps = sorted((e for e in events if e["name"].startswith("ProfilerStep#")), key=lambda e: e["ts"])
    tally.counts["operators"] += len(operators)
    tally.counts["captures_with_operators"] += bool(operators)
    if request.kind != "--steps":
        steps = steps[1:-1]  # the window's edges cut these
    elif len(steps) != request.steps:
        yield "failed_captures", f"it has {len(steps)} steps"
    state = process["collectors"].get("ops", "")
    if may_give_way and "gave way" in state:
        tally.counts["captures_that_gave_way"] += 1
    elif state != "ok" or not operators:
        yield "failed_captures", f"it has {len(operators)} operators, and says {state!r}"
    else:
        tally.counts["whole_steps"] += len(steps)
        yield from _incomplete_steps(steps, operators)
    if any(bool(e["args"].get("Input Dims")) != request.shapes for e in _named(operators, "aten::addmm")):
        yield "failed_captures", "its shapes are not as asked"


def _named(events: list[Event], name: str) -> list[Event]:
    return [event for event in events if event["name"] == name]


def _incomplete_steps(steps: list[Event], operators: list[Event]) -> Iterator[tuple[str, str]]:
    for name, expected in _PER_STEP.items():
        starts = [event["ts"] for event in _named(operators, name)]
        for step in steps:
            found = sum(0 <= start - step["ts"] < step["dur"] for start in starts)
            if found != expected:
                kind = "lost_events" if found < expected else "duplicated_events"
                yield kind, f"{step['name']} has {found} of {name}, not {expected}"
