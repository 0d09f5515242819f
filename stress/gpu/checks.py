"""What only a GPU can show. Each check runs known work, and compares the trace with it."""

import json
from collections.abc import Callable
from functools import partial
from statistics import median

from stress.gpu import jobs
from stress.gpu.check_run import CheckRun, GpuTrace
from stress.gpu.device import NOT_INITIALISED, SPIN_DEMANGLED

_CLOCK_TOLERANCE_US = 100
_MOST_LOST_MS = 250  # the flush period, and room for a busy machine
_MOST_COST = 1.25  # of torch.profiler's


def _expect_whole(run: CheckRun, trace: GpuTrace, kernels: dict[str, int]) -> None:
    run.expect(f"kernels in {trace.name}", trace.kernels(), kernels)
    run.expect(f"dropped in {trace.name}", sum(p["dropped"] for p in trace.processes.values()), 0)
    works = [e for cat in ("kernel", "gpu_memcpy", "gpu_memset") for e in trace.find(cat=cat)]
    run.expect(f"arrows in {trace.name}", len(trace.find(cat="ac2g", ph="f")), len(works))


def _misalignment_us(spans: list[dict], kernels: list[dict]) -> float:
    """How far a kernel lies outside the span that launched it and waited for it. Negative if inside."""
    return max(
        max(span["ts"] - kernel["ts"], kernel["ts"] + kernel["dur"] - span["ts"] - span["dur"])
        for span, kernel in zip(spans, kernels, strict=True)
    )


def doctor(run: CheckRun) -> None:
    rows = json.loads(run.fsprof("doctor", "--json", codes=(0, 1)))["checks"]
    for row in rows:
        if row["name"] in ("gpu", "pth"):
            run.expect(row["message"], row["status"], "ok")
            run.figures[row["name"]] = row["message"]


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
    outside_us, length_us = _misalignment_us(spans, kernels), median(kernel["dur"] for kernel in kernels)
    run.figures |= {"furthest outside its span, us": outside_us, "length of a 2 ms kernel, us": length_us}
    run.expect("kernels lie inside their spans", outside_us <= _CLOCK_TOLERANCE_US)
    run.expect(
        "kernels have their length", abs(length_us - jobs.CLOCK_KERNEL_NS / 1000) <= _CLOCK_TOLERANCE_US
    )


def graphs(run: CheckRun) -> None:
    run.job("graphs")
    for trace in (run.trace("first.json"), run.trace("second.json")):
        _expect_whole(run, trace, {"earlier": 100, "during": 60})
        run.expect("every node has a graph id", all(e["args"]["graph id"] for e in trace.find(cat="kernel")))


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
    job = run.start("stress.gpu.jobs", "busy")
    run.wait_for_output(job)
    try:
        for name in ("first.json", "second.json"):
            run.fsprof("trace", "-d", "1s" if run.is_quick else "3s", "-o", name)
            trace = run.trace(name)
            run.expect(f"state in {name}", trace.states(), ["ok"])
            run.figures[f"first kernel in {name}, ms"] = trace.find(cat="kernel")[0]["ts"] / 1000
    finally:
        run.fsprof("daemon", "--stop", codes=(0, 1))
    run.finish(job)


def launch_cost(run: CheckRun) -> None:
    times = run.job("launch_cost", 0.05 if run.is_quick else 0.5)
    run.figures |= {f"launch {when}, us": us for when, us in times.items()}
    run.expect("it was recording", bool(run.trace().kernels()))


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
        elif name.startswith("ours"):
            run.expect(f"{name} gave way", "torch.profiler" in trace.states()[0])


def torch_graph(run: CheckRun) -> None:
    run.job("graph", module="torch_jobs")
    run.expect("nodes", sum(bool(e["args"]["graph id"]) for e in run.trace().find(cat="kernel")), 40)


def torch_cost(run: CheckRun) -> None:
    """Each as a multiple of its own process's time before any capture."""
    ratios = {}
    for who in ("ours", "torch.profiler"):
        times = run.job("cost", who, 0.05 if run.is_quick else 0.5, module="torch_jobs")
        run.figures |= {f"{who}: operator {when}, us": us for when, us in times.items()}
        ratios[who] = {when: us / times["before"] for when, us in times.items()}
    run.expect("it was recording", bool(run.trace().kernels()))
    for when in ("during", "after"):
        is_cheap = ratios["ours"][when] <= _MOST_COST * ratios["torch.profiler"][when]
        run.expect(f"at most {_MOST_COST} times torch.profiler's time {when} a capture", is_cheap)


# Each with the seconds after which it counts as hung.
CHECKS: dict[str, tuple[Callable[[CheckRun], None], int]] = {
    "doctor": (doctor, 60),
    "records": (records, 30),
    "cuda-python": (cuda_python, 30),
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
