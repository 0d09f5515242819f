"""What recording costs, beside viztracer, py-spy, cProfile and torch.profiler.

Every tool takes its turn in one interpreter, in shuffled order, and each burst is paired with one just
before or after it that has no tool. So drift in the machine's speed cancels out.
"""

import contextlib
import json
import random
import time
from importlib.util import find_spec

import forksafe_prof
from benchmarks import harness, tools, workloads
from benchmarks.harness import ratios, spread

_TORCH_ONLY = ("fsprof --ops", "torch.profiler")
_EXACT = ("fsprof, every call", "fsprof --python calls", "viztracer", "cProfile", "torch.profiler, stacks")


def _seconds(burst: workloads.Burst) -> float:
    began = time.perf_counter()
    burst()
    return time.perf_counter() - began


def take_turns(workload: str, names: list[str], rounds: int, folder: str) -> None:
    """In a fresh interpreter. Prints each tool's times, and those paired with them."""
    burst, order = getattr(workloads, workload)(), random.Random(0)
    times: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in names}
    for number in range(-1, rounds):  # the first round warms everything up
        for name in order.sample(names, len(names)):
            before = _seconds(burst) if number % 2 else 0
            with tools.TOOLS[name](folder):
                with_tool = _seconds(burst)
            if number >= 0:
                times[name][0].append(with_tool)
                times[name][1].append(before or _seconds(burst))
    print(json.dumps(times))


def _measure(workload: str, names: list[str], rounds: int, folder: str) -> dict[str, list[list[float]]]:
    if absent := [name for name in names if not tools.is_installed(name)]:
        print(f"\nNot installed, so left out: {'; '.join(absent)}")
    arguments = (workload, [name for name in names if name not in absent], rounds, folder)
    return dict(harness.fresh(f"from benchmarks.peers import take_turns; take_turns{arguments!r}"))


def _slowdowns(title: str, times: dict[str, list[list[float]]]) -> None:
    rows = [
        (name, spread([1000 * s for s in pair[0]], 1), spread(ratios(*pair), 3))
        for name, pair in times.items()
    ]
    harness.table(title, ("", "ms", "x no tool"), rows)


def calls(rounds: int, folder: str) -> None:
    times = _measure("empty_calls", list(_EXACT), rounds, folder)
    added = {
        name: [(on - off) / workloads.CALLS * 1e9 for on, off in zip(*pair, strict=True)]
        for name, pair in times.items()
    }
    theirs = added.get("viztracer")
    rows = [(name, spread(ns, 0), spread(ratios(ns, theirs)) if theirs else "") for name, ns in added.items()]
    harness.table("Added to each call of an empty function", ("", "ns", "x viztracer"), rows)


def cpu_bound(rounds: int, folder: str) -> None:
    names = [name for name in tools.TOOLS if not name.startswith(_TORCH_ONLY)]
    _slowdowns("A CPU-bound Python job", _measure("cpu_bound", names, rounds, folder))


def training(rounds: int, folder: str) -> None:
    if not find_spec("torch"):
        return print("\nPyTorch is not installed, so training is left out")
    return _slowdowns(
        "20 steps of a small transformer", _measure("training", list(tools.TOOLS), rounds, folder)
    )


def take_turns_at_spans(rounds: int, folder: str) -> None:
    managers = {"span": forksafe_prof.span, "nullcontext": contextlib.nullcontext}
    if find_spec("torch"):
        from torch.profiler import record_function

        managers["record_function"] = record_function
    times: dict[str, list[float]] = {name: [] for name in ("span, not recording", *managers)}
    for _ in range(rounds):
        times["span, not recording"].append(_seconds(workloads.blocks(forksafe_prof.span)))
        for name, manager in managers.items():
            with (tools.torch_profiler if name == "record_function" else tools.recording)(folder):
                times[name].append(_seconds(workloads.blocks(manager)))
    print(json.dumps(times))


def spans(rounds: int, folder: str) -> None:
    times = harness.fresh(f"from benchmarks.peers import take_turns_at_spans as go; go{(rounds, folder)!r}")
    rows = [
        (name, spread([s / workloads.SPANS * 1e9 for s in found], 0), spread(ratios(times["span"], found), 3))
        for name, found in times.items()
    ]
    harness.table("An empty `with` block, while recording", ("", "ns", "span / this"), rows)
