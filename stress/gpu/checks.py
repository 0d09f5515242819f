"""What only a GPU can show. Each check runs known work, and compares the trace with it."""

import json
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

from forksafe_prof._spool.gpu_reasons import NOTHING_TO_RECORD
from stress.gpu import jobs
from stress.gpu.batches import judge_batches
from stress.gpu.check_run import CheckRun
from stress.gpu.cost import judge_cost
from stress.gpu.device import NOT_INITIALISED, SPIN_DEMANGLED
from stress.gpu.traces import Event, GpuTrace, outside_us
from stress.gpu.windows import windows

_CLOCK_TOLERANCE_US = 100
_MOST_LOST_MS = 250  # the flush period, and room for a busy machine


def _expect_whole(run: CheckRun, trace: GpuTrace, kernels: dict[str, int]) -> None:
    """The arrows of graphs are left to `expect_replays`."""
    run.expect(f"kernels in {trace.name}", trace.kernels(), kernels)
    run.expect(f"dropped in {trace.name}", trace.dropped(), 0)
    works = [e for cat in ("kernel", "gpu_memcpy", "gpu_memset") for e in trace.find(cat=cat)]
    bare = [work for work in works if not work["args"]["graph id"] and not trace.has_arrow(work)]
    run.expect(f"work with no arrow in {trace.name}", len(bare), 0)


def expect_replays(
    run: CheckRun, trace: GpuTrace, calls: list[Event], kernels: list[Event], nodes: int, is_first: bool
) -> None:
    """`calls` launched one graph, and `kernels` are its nodes.

    After a process's first capture, some releases of CUPTI give these a wrong correlation. So their arrows
    may then be absent, but never wrong.
    """
    found = len(calls), sum(bool(kernel["args"]["graph id"]) for kernel in kernels)
    wanted = jobs.REPLAYS, jobs.REPLAYS * nodes
    run.expect(f"graph launches, and kernels with a graph id, in {trace.name}", found, wanted)
    if found != wanted or len(kernels) != wanted[1]:
        return
    drawn = [(calls[index // nodes], e) for index, e in enumerate(kernels) if trace.has_arrow(e)]
    wrong = sum(not trace.has_only_arrow_from(call, kernel) for call, kernel in drawn)
    run.expect(f"graph kernels with a wrong arrow in {trace.name}", wrong, 0)
    if is_first:
        run.expect(f"graph kernels with an arrow in {trace.name}", len(drawn), len(kernels))
    else:
        run.figures["arrows of a graph in a later capture"] = f"{len(drawn)} of {len(kernels)}"


def _expect_node_replays(run: CheckRun, trace: GpuTrace, is_first: bool) -> None:
    calls, kernels = trace.find(name="cuGraphLaunch"), trace.find(cat="kernel", name="node")
    expect_replays(run, trace, calls, kernels, 4, is_first)


def _misalignment_us(spans: list[Event], kernels: list[Event]) -> float:
    return max(outside_us(span, kernel) for span, kernel in zip(spans, kernels, strict=True))


def doctor(run: CheckRun) -> None:
    rows = json.loads(run.fsprof("doctor", "--json", codes=(0, 1)))["checks"]
    by_name = {row["name"]: row for row in rows}
    for name in ("gpu", "pth"):
        run.expect(by_name[name]["message"], by_name[name]["status"], "ok")
        run.figures[name] = by_name[name]["message"]
    run.expect("it tried a capture", "CUPTI" in by_name["gpu"]["message"])


def records(run: CheckRun) -> None:
    run.job("records")
    trace = run.trace()
    _expect_whole(run, trace, {SPIN_DEMANGLED: 1})
    run.expect("states", trace.states(), ["ok"])
    args = trace.find(cat="kernel")[0]["args"]
    run.expect("grid and block", (args["grid"], args["block"]), ([2, 3, 4], [32, 2, 3]))
    run.expect(
        "registers and shared memory", args["registers per thread"] > 0 and args["shared memory"] >= 1024
    )
    for name in ("Memset (Device)", "Memcpy HtoD (Pageable -> Device)"):
        run.expect(f"bytes of {name}", sum(e["args"]["bytes"] for e in trace.find(name=name)), 1 << 20)
    (call,) = trace.find(name="cuLaunchKernel")
    run.expect("the launching thread", call["tid"], call["pid"])
    run.expect("a described device", any(device["numSms"] for device in trace.data["deviceProperties"]))


def expect_records_or_reason(run: CheckRun, trace: GpuTrace) -> None:
    (state,) = trace.states()
    run.figures[f"collectors.gpu in {trace.name}"] = state
    if state == "ok" or "cupti_version" in trace.data:  # once CUPTI has started, a reason excuses no loss
        _expect_whole(run, trace, {SPIN_DEMANGLED: jobs.DEFAULT_LAUNCHES})
    elif not state or state in NOTHING_TO_RECORD:
        run.misses.append(f"{trace.name} is of a process that used the GPU, and says {state!r}")


def default(run: CheckRun) -> None:
    run.job("default")
    run.fsprof("run", "-o", "run.json", "--", sys.executable, "-m", "stress.gpu.jobs", "plain")
    for name in ("block.json", "run.json"):
        expect_records_or_reason(run, run.trace(name))


def cuda_python(run: CheckRun) -> None:
    expected = run.job("fill", module="cuda_python_jobs")
    trace = run.trace()
    run.expect("states", trace.states(), ["ok"])
    run.expect(
        "bytes filled", [e["args"]["bytes"] for e in trace.find(cat="gpu_memset")], [expected["bytes"]]
    )
    described = [
        {key: device.get(key) for key in expected["devices"][0]} for device in trace.data["deviceProperties"]
    ]
    run.expect("deviceProperties", described, expected["devices"])
    run.expect("UUIDs", [p.get("gpu_uuids") for p in trace.processes.values()], [expected["uuids"]])


def children(method: str, run: CheckRun) -> None:
    run.expect("exit codes", set(run.job("children", method)), {0})
    trace = run.trace()
    _expect_whole(run, trace, {f"child{count}": count for count in jobs.CHILD_COUNTS})
    run.expect("sets of GPU rows", len({e["pid"] for e in trace.find(cat="kernel")}), len(jobs.CHILD_COUNTS))
    run.expect("whole GPU captures", trace.states().count("ok"), len(jobs.CHILD_COUNTS))


def pool(run: CheckRun) -> None:
    run.job("pool")
    _expect_whole(run, run.trace(), {"task": sum(range(1, 41))})


def poisoned(run: CheckRun) -> None:
    codes = run.job("poisoned")
    run.expect("what cuInit gave each child", set(codes), {NOT_INITIALISED})
    before, during = run.trace("before.json"), run.trace("during.json")
    _expect_whole(run, during, {"parent": 1000})
    for trace, count in ((before, 1), (during, len(codes) - 1)):
        run.expect(f"children's spans in {trace.name}", len(trace.find(name="in the child")), count)
        run.expect(
            f"advice to use forkserver in {trace.name}",
            sum("forkserver" in state for state in trace.states()),
            count,
        )


def clock(run: CheckRun) -> None:
    run.job("clock", 0.1 if run.is_quick else 10)
    trace = run.trace()
    spans, kernels = trace.find(name="launch and wait"), trace.find(cat="kernel")
    _expect_whole(run, trace, {SPIN_DEMANGLED: len(spans)})
    furthest_us, length_us = _misalignment_us(spans, kernels), median(kernel["dur"] for kernel in kernels)
    run.figures |= {"furthest outside its span, us": furthest_us, "length of a 2 ms kernel, us": length_us}
    run.expect("kernels lie inside their spans", furthest_us <= _CLOCK_TOLERANCE_US)
    run.expect(
        "kernels have their length", abs(length_us - jobs.CLOCK_KERNEL_NS / 1000) <= _CLOCK_TOLERANCE_US
    )


def graphs(run: CheckRun) -> None:
    run.job("graphs")
    nodes = {"earlier": 5, "during": 3}
    for number, trace in enumerate(map(run.trace, ("first.json", "second.json"))):
        _expect_whole(run, trace, {name: count * jobs.REPLAYS for name, count in nodes.items()})
        for turn, (name, count) in enumerate(nodes.items()):
            calls, kernels = trace.find(name="cuGraphLaunch")[turn::2], trace.find(cat="kernel", name=name)
            expect_replays(run, trace, calls, kernels, count, number == 0)


def stream_capture(run: CheckRun) -> None:
    run.job("stream_capture")
    for number, trace in enumerate(map(run.trace, ("first.json", "second.json", "last.json"))):
        _expect_whole(run, trace, {"node": 4 * jobs.REPLAYS})
        _expect_node_replays(run, trace, number == 0)
    _expect_whole(run, run.trace("stopped.json"), {SPIN_DEMANGLED: jobs.DEFAULT_LAUNCHES})
    run.expect("states", run.states, {"ok"})


def idle(run: CheckRun) -> None:
    count, seconds = (3, 0) if run.is_quick else (4, 15)
    run.job("idle", count, seconds)
    for number in range(count):
        trace = run.trace(f"{number}.json")
        _expect_whole(run, trace, {"plain": jobs.IDLE_LAUNCHES, "node": 4 * jobs.REPLAYS})
        _expect_node_replays(run, trace, number == 0)
        verdict = judge_batches(trace, is_timed=False)
        run.expect(f"batches in {trace.name}", verdict.judged.total(), jobs.IDLE_LAUNCHES)
        run.misses += [f"{trace.name}: {miss}" for miss in verdict.misses[:2]]
        if trace.kernels().get("plain"):
            run.figures[f"furthest outside its span in {trace.name}, us"] = verdict.outside_us
    run.expect("states", run.states, {"ok"})


def rounds(run: CheckRun) -> None:
    edges_s = run.job("rounds", 2 if run.is_quick else 20)
    for number in range(len(edges_s)):
        trace = run.trace(f"{number}.json")
        _expect_whole(run, trace, {"inside": jobs.ROUND_THREADS * jobs.ROUND_LAUNCHES})
        run.expect(f"state in {trace.name}", trace.states(), ["ok"])
    starts_s, ends_s = zip(*edges_s, strict=True)
    run.figures |= {"first start, s": starts_s[0], "later starts, s": median(starts_s[1:])}
    run.figures["stop and export, s"] = median(ends_s)


def killed(run: CheckRun) -> None:
    run.job("killed")
    trace = run.trace()
    lost_ms = (trace.find(ph="i", name="killed")[0]["ts"] - trace.find(cat="kernel")[-1]["ts"]) / 1000
    run.figures["lost, ms"] = lost_ms
    run.expect(f"at most {_MOST_LOST_MS} ms are lost", -1 <= lost_ms <= _MOST_LOST_MS)


def outside(run: CheckRun) -> None:
    job = run.start_job("busy")
    for name in ("first.json", "second.json"):
        run.fsprof("trace", "--gpu", "-d", "1s" if run.is_quick else "3s", "-o", name)
        trace = run.trace(name)
        run.expect(f"state in {name}", trace.states(), ["ok"])
        run.figures[f"first kernel in {name}, ms"] = trace.find(cat="kernel")[0]["ts"] / 1000
    run.finish(job)


def cost(module: str, run: CheckRun) -> None:
    measured = run.job("cost", 8 if run.is_quick else 240, module=module)
    judge_cost(run, measured["phases"])
    for when in measured["phases"].keys() & {"during", "beside"}:
        trace = run.trace(f"{when}.json")
        # PyTorch may add kernels of its own to a replay.
        if (found := sum(trace.kernels().values())) >= measured["kernels"]:
            (run.folder / trace.name).unlink()  # it is large, and says nothing about a time
        else:
            run.misses.append(f"{trace.name} has {found} kernels, of {measured['kernels']}")


def torch_sharing(run: CheckRun) -> None:
    run.job("sharing", module="torch_jobs")
    counts = {"ours-first": 11, "theirs-after": 12, "ours-after": 13, "ours-outside": 14}
    counts |= {"theirs-inside": 15, "theirs-outside": 16, "ours-inside": 0}
    for name, count in counts.items():
        trace = run.trace(f"{name}.json")
        kernels = trace.find(cat="kernel")
        run.expect(f"kernels in {name}", len(kernels), count)
        run.expect(f"launches in {name}", len(trace.find(name="cudaLaunchKernel")), count)
        if kernels and (spans := trace.find(cat="user_annotation", name="work")):
            run.expect(
                f"{name} is aligned", _misalignment_us(spans * len(kernels), kernels) <= _CLOCK_TOLERANCE_US
            )
        if name in ("ours-first", "ours-after"):
            run.expect(f"operators in {name}", len(trace.find(name="aten::add_")), count)
            run.expect(
                f"{name} joins each kernel to its operator",
                [kernel["args"].get("External id", 0) for kernel in kernels]
                == [operator["args"].get("External id") for operator in trace.find(name="aten::add_")],
            )
        elif name.startswith("ours"):
            run.expect(f"{name} gave way", "torch.profiler" in trace.states()[0])


def torch_backward(run: CheckRun) -> None:
    run.job("backward", module="torch_jobs")
    trace = run.trace("t.json")
    names = {op["args"].get("External id", 0): op["name"] for op in trace.find(cat="cpu_op")}
    causes = [names.get(kernel["args"].get("External id")) for kernel in trace.find(cat="kernel")]
    run.expect("kernels with no operator", causes.count(None), 0)
    run.expect("kernels of aten::sigmoid_backward", causes.count("aten::sigmoid_backward"), 20)


def torch_graph(run: CheckRun) -> None:
    run.job("graph", module="torch_jobs")
    for number, trace in enumerate(map(run.trace, ("first.json", "second.json"))):
        kernels = [kernel for kernel in trace.find(cat="kernel") if kernel["args"]["graph id"]]
        expect_replays(run, trace, trace.find(name="cudaGraphLaunch"), kernels, 4, number == 0)


class Check(NamedTuple):
    function: Callable[[CheckRun], None]
    limit_s: int  # after which it counts as hung
    module: str = "jobs"  # has its programs, and says whether they can run here


# The most telling come first, because a few hangs can use up the time of the rest.
CHECKS = {
    "records": Check(records, 30),
    "default": Check(default, 30),
    "stream-capture": Check(stream_capture, 30),
    "graphs": Check(graphs, 30),
    "fork": Check(partial(children, "fork"), 45),
    "launch-cost": Check(partial(cost, "jobs"), 60),
    "windows": Check(windows, 180),
    "idle": Check(idle, 80),
    "torch-cost": Check(partial(cost, "torch_jobs"), 100, "torch_jobs"),
    "torch-sharing": Check(torch_sharing, 90, "torch_jobs"),
    "torch-backward": Check(torch_backward, 40, "torch_jobs"),
    "torch-graph": Check(torch_graph, 60, "torch_jobs"),
    "poisoned": Check(poisoned, 40),
    "clock": Check(clock, 40),
    "pool": Check(pool, 40),
    "spawn": Check(partial(children, "spawn"), 45),
    "forkserver": Check(partial(children, "forkserver"), 45),
    "killed": Check(killed, 30),
    "doctor": Check(doctor, 60),
    "cuda-python": Check(cuda_python, 30, "cuda_python_jobs"),
    "rounds": Check(rounds, 60),
    "outside": Check(outside, 60),
}
