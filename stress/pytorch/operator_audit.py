"""Compares a trace of the training loop with what was asked for."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stress.tally import Tally

# What each step of the loop runs: forward through two layers, and back.
_PER_STEP = {"aten::addmm": 2, "AddmmBackward0": 2}

TraceEvent = dict[str, Any]


class OperatorRequest(NamedTuple):
    kind: str
    seconds: float
    steps: int
    shapes: bool


@dataclass
class OperatorAudit:
    request: OperatorRequest
    tally: Tally
    may_give_way: bool = False  # to the program's own profiler
    may_be_late: bool = False  # so only the steps between its first operator and its last must be whole

    def run(self, path: Path, trainer: int) -> bool:
        """True if nothing is amiss."""
        faults = list(self._faults(path, trainer))
        for kind, why in faults:
            self.tally.miss(kind, f"{path.name} ({self.request}): {why}")
        return not faults

    def _unless_late(self, why: str) -> Iterator[tuple[str, str]]:
        if self.may_be_late:
            self.tally.counts["empty_captures"] += 1
        else:
            yield "failed_captures", why

    def _faults(self, path: Path, trainer: int) -> Iterator[tuple[str, str]]:
        request, counts = self.request, self.tally.counts
        if not path.exists():
            yield from self._unless_late("there is no trace")
            return
        counts["captures"] += 1
        trace = json.loads(path.read_bytes())
        process = next((p for p in trace["fsprof"]["processes"] if p["os_pid"] == trainer), None)
        if not process or process["outcome"] != "traced":
            yield from self._unless_late(f"the trainer was not traced: {process}")
            return
        events = [event for event in trace["traceEvents"] if event["pid"] == process["pid"]]
        operators = [event for event in events if event.get("cat") == "cpu_op"]
        steps = sorted((e for e in events if e["name"].startswith("ProfilerStep#")), key=lambda e: e["ts"])
        counts["operators"] += len(operators)
        counts["captures_with_operators"] += bool(operators)
        if request.kind != "--steps":
            steps = steps[1:-1]  # the window's edges cut these
        elif len(steps) != request.steps:
            yield from self._unless_late(f"it has {len(steps)} steps")
        state = process["collectors"].get("ops", "")
        if self.may_give_way and "gave way" in state:
            counts["captures_that_gave_way"] += 1
        elif state != "ok" or not operators:
            yield from self._unless_late(f"it has {len(operators)} operators, and says {state!r}")
        else:
            if self.may_be_late:
                starts = [event["ts"] for event in operators]
                first_us, last_us = min(starts), max(starts)
                steps = [step for step in steps if first_us <= step["ts"] <= last_us - step["dur"]]
            counts["whole_steps"] += len(steps)
            yield from _incomplete_steps(steps, operators)
        if any(bool(e["args"].get("Input Dims")) != request.shapes for e in _named(operators, "aten::addmm")):
            yield "failed_captures", "its shapes are not as asked"


def _named(events: list[TraceEvent], name: str) -> list[TraceEvent]:
    return [event for event in events if event["name"] == name]


def _incomplete_steps(steps: list[TraceEvent], operators: list[TraceEvent]) -> Iterator[tuple[str, str]]:
    for name, expected in _PER_STEP.items():
        starts = [event["ts"] for event in _named(operators, name)]
        for step in steps:
            found = sum(0 <= start - step["ts"] < step["dur"] for start in starts)
            if found != expected:
                kind = "lost_events" if found < expected else "duplicated_events"
                yield kind, f"{step['name']} has {found} of {name}, not {expected}"
