"""What only a GPU can show. Each check runs known work, and compares the trace with it."""

import json
from collections.abc import Callable
from functools import partial
from statistics import median

from stress.gpu import jobs
from stress.gpu.bench import Bench, Trace
from stress.gpu.device import NOT_INITIALISED, SPIN_DEMANGLED

_CLOCK_TOLERANCE_US = 100
_MOST_LOST_MS = 250  # the flush period, and room for a busy host
_MOST_COST = 1.25  # of torch.profiler's


def _expect_whole(bench: Bench, trace: Trace, kernels: dict[str, int]) -> None:
    bench.expect(f"kernels in {trace.name}", trace.kernels(), kernels)
    bench.expect(f"dropped in {trace.name}", sum(p["dropped"] for p in trace.processes.values()), 0)
    works = [e for cat in ("kernel", "gpu_memcpy", "gpu_memset") for e in trace.find(cat=cat)]
    bench.expect(f"arrows in {trace.name}", len(trace.find(cat="ac2g", ph="f")), len(works))


def _misalignment_us(spans: list[dict], kernels: list[dict]) -> float:
    """How far a kernel lies outside the span that launched it and waited for it. Negative if inside."""
    return max(
        max(span["ts"] - kernel["ts"], kernel["ts"] + kernel["dur"] - span["ts"] - span["dur"])
        for span, kernel in zip(spans, kernels, strict=True)
    )


def doctor(bench: Bench) -> None:
    rows = json.loads(bench.fsprof("doctor", "--json", codes=(0, 1)))["checks"]
    for row in rows:
        if row["name"] in ("gpu", "pth"):
            bench.expect(row["message"], row["status"], "ok")
            bench.figures[row["name"]] = row["message"]


def records(bench: Bench) -> None:
    bench.job("records")
    trace = bench.trace()
    _expect_whole(bench, trace, {SPIN_DEMANGLED: 1})
    bench.expect("states", trace.states(), ["ok"])
    args = trace.find(cat="kernel")[0]["args"]
    bench.expect("grid and block", (args["grid"], args["block"]), ([2, 3, 4], [32, 2, 3]))
    bench.expect(
        "registers and shared memory", args["registers per thread"] > 0 and args["shared memory"] >= 1024
    )
    for name in ("Memset (Device)", "Memcpy HtoD (Pageable -> Device)"):
        bench.expect(f"bytes of {name}", sum(e["args"]["bytes"] for e in trace.find(name=name)), 1 << 20)
    (call,) = trace.find(name="cuLaunchKernel")
    bench.expect("the launching thread", call["tid"], call["pid"])
    bench.expect("a described device", any(device["numSms"] for device in trace.data["deviceProperties"]))


def children(method: str, bench: Bench) -> None:
    bench.expect("exit codes", set(bench.job("children", method)), {0})
    trace = bench.trace()
    _expect_whole(bench, trace, {f"child{count}": count for count in jobs.CHILD_COUNTS})
    bench.expect(
        "sets of GPU rows", len({e["pid"] for e in trace.find(cat="kernel")}), len(jobs.CHILD_COUNTS)
    )
    bench.expect("whole GPU captures", trace.states().count("ok"), len(jobs.CHILD_COUNTS))


def pool(bench: Bench) -> None:
    bench.job("pool")
    _expect_whole(bench, bench.trace(), {"task": sum(range(1, 41))})


def poisoned(bench: Bench) -> None:
    codes = bench.job("poisoned")
    bench.expect("what cuInit gave each child", set(codes), {NOT_INITIALISED})
    before, during = bench.trace("before.json"), bench.trace("during.json")
    _expect_whole(bench, during, {"parent": 1000})
    for trace, count in ((before, 1), (during, len(codes) - 1)):
        bench.expect(f"children's spans in {trace.name}", len(trace.find(name="in the child")), count)
        bench.expect(f"cures in {trace.name}", sum("forkserver" in state for state in trace.states()), count)


def clock(bench: Bench) -> None:
    bench.job("clock", 0.1 if bench.is_quick else 10)
    trace = bench.trace()
    spans, kernels = trace.find(name="launch and wait"), trace.find(cat="kernel")
    _expect_whole(bench, trace, {SPIN_DEMANGLED: len(spans)})
    outside_us, length_us = _misalignment_us(spans, kernels), median(kernel["dur"] for kernel in kernels)
    bench.figures |= {"furthest outside its span, us": outside_us, "length of a 2 ms kernel, us": length_us}
    bench.expect("kernels lie inside their spans", outside_us <= _CLOCK_TOLERANCE_US)
    bench.expect(
        "kernels have their length", abs(length_us - jobs.CLOCK_KERNEL_NS / 1000) <= _CLOCK_TOLERANCE_US
    )


def graphs(bench: Bench) -> None:
    bench.job("graphs")
    for trace in (bench.trace("first.json"), bench.trace("second.json")):
        _expect_whole(bench, trace, {"earlier": 100, "during": 60})
        bench.expect(
            "every node has a graph id", all(e["args"]["graph id"] for e in trace.find(cat="kernel"))
        )


def rounds(bench: Bench) -> None:
    edges_s = bench.job("rounds", 2 if bench.is_quick else 20)
    for number in range(len(edges_s)):
        trace = bench.trace(f"{number}.json")
        _expect_whole(bench, trace, {"inside": jobs.ROUND_THREADS * jobs.ROUND_LAUNCHES})
        bench.expect(f"state in {trace.name}", trace.states(), ["ok"])
    starts_s, ends_s = zip(*edges_s, strict=True)
    bench.figures |= {"first start, s": starts_s[0], "later starts, s": median(starts_s[1:])}
    bench.figures["stop and export, s"] = median(ends_s)


def killed(bench: Bench) -> None:
    bench.job("killed")
    trace = bench.trace()
    lost_ms = (trace.find(ph="i", name="killed")[0]["ts"] - trace.find(cat="kernel")[-1]["ts"]) / 1000
    bench.figures["lost, ms"] = lost_ms
    bench.expect(f"at most {_MOST_LOST_MS} ms are lost", -1 <= lost_ms <= _MOST_LOST_MS)


def outside(bench: Bench) -> None:
    job = bench.start("stress.gpu.jobs", "busy")
    bench.wait_for_output(job)
    try:
        for name in ("first.json", "second.json"):
            bench.fsprof("trace", "-d", "1s" if bench.is_quick else "3s", "-o", name)
            trace = bench.trace(name)
            bench.expect(f"state in {name}", trace.states(), ["ok"])
            bench.figures[f"first kernel in {name}, ms"] = trace.find(cat="kernel")[0]["ts"] / 1000
    finally:
        bench.fsprof("daemon", "--stop", codes=(0, 1))
    bench.finish(job)


def launch_cost(bench: Bench) -> None:
    times = bench.job("launch_cost", 0.05 if bench.is_quick else 0.5)
    bench.figures |= {f"launch {when}, us": us for when, us in times.items()}
    bench.expect("it was recording", bool(bench.trace().kernels()))


def torch_sharing(bench: Bench) -> None:
    bench.job("sharing", module="torch_jobs")
    counts = {"ours-first": 11, "theirs-after": 12, "ours-after": 13, "ours-outside": 14}
    counts |= {"theirs-inside": 15, "theirs-outside": 16, "ours-inside": 0}
    for name, count in counts.items():
        trace = bench.trace(f"{name}.json")
        kernels = trace.find(cat="kernel")
        bench.expect(f"kernels in {name}", len(kernels), count)
        bench.expect(f"launches in {name}", len(trace.find(name="cudaLaunchKernel")), count)
        if kernels and (spans := trace.find(cat="user_annotation", name="work")):
            bench.expect(
                f"{name} is aligned", _misalignment_us(spans * len(kernels), kernels) <= _CLOCK_TOLERANCE_US
            )
        if name in ("ours-first", "ours-after"):
            bench.expect(f"operators in {name}", len(trace.find(name="aten::add_")), count)
        elif name.startswith("ours"):
            bench.expect(f"{name} gave way", "torch.profiler" in trace.states()[0])


def torch_graph(bench: Bench) -> None:
    bench.job("graph", module="torch_jobs")
    bench.expect("nodes", sum(bool(e["args"]["graph id"]) for e in bench.trace().find(cat="kernel")), 40)


def torch_cost(bench: Bench) -> None:
    """Each as a multiple of its own process's time before any capture."""
    ratios = {}
    for who in ("ours", "torch.profiler"):
        times = bench.job("cost", who, 0.05 if bench.is_quick else 0.5, module="torch_jobs")
        bench.figures |= {f"{who}: operator {when}, us": us for when, us in times.items()}
        ratios[who] = {when: us / times["before"] for when, us in times.items()}
    bench.expect("it was recording", bool(bench.trace().kernels()))
    for when in ("during", "after"):
        is_cheap = ratios["ours"][when] <= _MOST_COST * ratios["torch.profiler"][when]
        bench.expect(f"at most {_MOST_COST} times torch.profiler's time {when} a capture", is_cheap)


# Each with the seconds after which it counts as hung.
CHECKS: dict[str, tuple[Callable[[Bench], None], int]] = {
    "doctor": (doctor, 60),
    "records": (records, 30),
    **{method: (partial(children, method), 45) for method in ("fork", "forkserver", "spawn")},
    "pool": (pool, 40),
    "poisoned": (poisoned, 40),
    "clock": (clock, 40),
    "graphs": (graphs, 30),
    "torch-sharing": (torch_sharing, 90),
    "torch-graph": (torch_graph, 60),
    "torch-cost": (torch_cost, 100),
    "rounds": (rounds, 60),
    "killed": (killed, 30),
    "outside": (outside, 60),
    "launch-cost": (launch_cost, 40),
}
