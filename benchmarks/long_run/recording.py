"""Real samples to replay, from a run of workload.py. The trace is read here, and not by the product."""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import FSPROF

RATE_HZ = 1000  # ten times that of the replay, for more different stacks in the same time
_WORKLOAD = str(Path(__file__).with_name("workload.py"))
_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")

Frame = tuple[str, str, int, int]  # name, file, first line and current line


class State(NamedTuple):
    frames: tuple[Frame, ...]
    wait: str
    running: float  # as a share
    holds_gil: bool


class Recording(NamedTuple):
    """Of one process."""

    states: list[State]
    looks: np.ndarray  # the index of its state in each period
    tasks: np.ndarray  # and a number for the task that it was in


def record(path: Path, seconds: float) -> None:
    command = [
        *FSPROF,
        "run",
        "--rate",
        str(RATE_HZ),
        "-o",
        str(path),
        "--",
        FSPROF[0],
        _WORKLOAD,
        str(seconds),
    ]
    subprocess.run(command, check=True, capture_output=True)


def read(path: Path) -> tuple[Recording, Recording]:
    """The parent's and the worker's."""
    trace = json.loads(path.read_bytes())
    parent, worker = (process["pid"] for process in trace["fsprof"]["processes"])
    return _of(trace["traceEvents"], parent, "main"), _of(trace["traceEvents"], worker, "work")


def _of(events: list[dict], pid: int, loop: str) -> Recording:
    functions, stacks = {}, {0: ()}
    states, tasks, rows = {}, {}, []
    for event in (event for event in events if event["pid"] == pid):
        args = event.get("args", {})
        if event["name"] == "stacks":
            functions |= {number: tuple(rest) for number, *rest in args.get("functions", ())}
            for node, caller, function, line in zip(*[map(int, args["nodes"].split())] * 4, strict=True):
                # Without comprehensions, which a report gives to their callers, the truth needs no such rule.
                is_inline = functions[function][0].endswith(_INLINE)
                stacks[node] = stacks[caller] + (() if is_inline else ((*functions[function], line),))
        elif event.get("cat") == "python_state":
            frames = stacks[args["stack"]]
            names = [frame[0] for frame in frames]
            if loop not in names or any(not frame[3] or "importlib" in frame[1] for frame in frames):
                continue
            # The recording may have shared its cores. The replayed job has one for each worker.
            running = 1 if args["wait"] == "core" else round(min(args["cpu_us"] / event["dur"], 1), 1)
            state = State(frames, args["wait"], running, "holds_gil" in args)
            task = tuple(names[names.index(loop) :][:2])
            looks = max(round(event["dur"] * RATE_HZ / 1e6), 1)
            rows += [(states.setdefault(state, len(states)), tasks.setdefault(task, len(tasks)))] * looks
    return Recording(list(states), *np.array(rows).T)
