"""What recording costs, beside viztracer, py-spy, cProfile and torch.profiler. `lanes` has the method."""

import contextlib
import json
import time
from collections.abc import Callable
from importlib.util import find_spec

import forksafe_prof
from benchmarks import harness, lanes, tools, workloads
from benchmarks.commands import BARE
from benchmarks.harness import mean_and_error, ratios, spread

_TORCH_ONLY = ("fsprof --ops", "torch.profiler")
_EXACT = ("fsprof, every call", "fsprof --python calls", "viztracer", "cProfile")
_LIGHT = ("nothing (the noise)", "fsprof, armed", "fsprof, flight recorder", "fsprof, default capture")


def _seconds(burst: workloads.Burst) -> float:
    began = time.perf_counter()
    burst()
    return time.perf_counter() - began


def _slowdowns(title: str, workload: str, names: list[str], batches: int, folder: str) -> None:
    times = lanes.measure(workload, names, max(batches, 2), folder)
    bare, rows = times.pop(BARE), []
    for name, seconds in times.items():
        found = ratios(seconds, bare)
        rows.append((name, spread(found, 3), mean_and_error(found, 4)))
    harness.table(title, ("", "x no tool", "the mean, and twice its standard error"), rows)


def calls(rounds: int, folder: str) -> None:
    times = lanes.measure("empty_calls", [BARE, *_EXACT], max(rounds // 2, 2), folder)
    bare, count = times.pop(BARE), workloads.CALLS * lanes.TURNS
    added = {
        name: [(on - off) / count * 1e9 for on, off in zip(seconds, bare, strict=True)]
        for name, seconds in times.items()
    }
    theirs = added.get("viztracer")
    rows = [(name, spread(ns, 0), spread(ratios(ns, theirs)) if theirs else "") for name, ns in added.items()]
    harness.table("Added to each call of an empty function", ("", "ns", "x viztracer"), rows)


def throughput(rounds: int, folder: str) -> None:
    """The settings that are meant to be left on need more batches than the rest."""
    _slowdowns("A CPU-bound Python job", "cpu_bound", [BARE, *_LIGHT], 2 * rounds, folder)


def cpu_bound(rounds: int, folder: str) -> None:
    names = [name for name in tools.TOOLS if not name.startswith(_TORCH_ONLY)]
    _slowdowns("A CPU-bound Python job, beside the peers", "cpu_bound", names, rounds // 3, folder)


def training(rounds: int, folder: str) -> None:
    if not find_spec("torch"):
        return print("\nPyTorch is not installed, so training is left out")
    return _slowdowns("Training a small transformer", "training", list(tools.TOOLS), rounds // 6, folder)


def _in_turns(*managers: Callable[[str], contextlib.AbstractContextManager[object]]) -> list[float]:
    bursts = [workloads.blocks(manager) for manager in managers]
    turns = [[_seconds(burst) for burst in bursts] for _ in range(lanes.TURNS)]
    return list(map(sum, zip(*turns, strict=True)))


def take_turns_at_spans(rounds: int, folder: str) -> None:
    times: dict[str, list[float]] = {}
    for _ in range(rounds):
        found = {"span, not recording": _in_turns(forksafe_prof.span)[0]}
        with tools.recording(folder):
            found["span"], found["nullcontext"] = _in_turns(forksafe_prof.span, contextlib.nullcontext)
        if find_spec("torch"):
            from torch.profiler import record_function

            with tools.torch_profiler(folder):
                (found["record_function"],) = _in_turns(record_function)
        for name, seconds in found.items():
            times.setdefault(name, []).append(seconds / lanes.TURNS)
    print(json.dumps(times))


def spans(rounds: int, folder: str) -> None:
    times = harness.fresh(f"from benchmarks.peers import take_turns_at_spans as go; go{(rounds, folder)!r}")
    rows = [
        (name, spread([s / workloads.SPANS * 1e9 for s in found], 0), spread(ratios(times["span"], found), 3))
        for name, found in times.items()
    ]
    harness.table("An empty `with` block, while recording", ("", "ns", "span / this"), rows)
