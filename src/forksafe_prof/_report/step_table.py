"""How a role's time divides into steps, and its steps into parts."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.findings import starvation
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.roles import Role

_MOST_PARTS = 8
# A stack belongs to the first phase whose mark it has: a collective inside forward() is a collective.
_PHASES = {
    frames.COMPILE: "compile",
    frames.COLLECTIVE: "collectives",
    frames.GPU_SYNC: "wait for GPU",
    frames.BACKWARD: "backward",
    frames.FORWARD: "forward",
    frames.OPTIMIZER: "optimizer",  # last, because its step() can call a closure that runs the model
}


def describe_steps(job: Job, role: Role) -> dict[str, Any]:
    def longest_ns(kind: str) -> int:
        return max((row[1] - row[0] for p in role.processes for row in p.rows(kind)), default=0)

    count = sum(len(process.rows(model.STEPS)) for process in role.processes)
    stretches = [_stretches_ns(process) for process in role.processes]
    whole_ns = sum(process.step_ns for process in role.processes)
    longest_whole_ns, longest_unfinished_ns = longest_ns(model.STEPS), longest_ns(model.UNFINISHED_STEPS)
    return {
        "count": count,
        "mean_s": whole_ns / count / 1e9 if count else None,
        "longest_s": max(longest_whole_ns, longest_unfinished_ns) / 1e9,
        "longest_is_unfinished": longest_unfinished_ns > longest_whole_ns,
        **{f"{name}_s": sum(one[name] for one in stretches) / 1e9 for name in stretches[0]},
        "split": _split(job, role, whole_ns) if whole_ns else [],
    }


def _stretches_ns(process: Process) -> dict[str, int]:
    """They add up to its life. A step that began before the recording counts as time before the first."""
    kinds = process.rows(model.STEPS), process.rows(model.UNFINISHED_STEPS)
    start_ns, end_ns = intervals.extent(intervals.union(*kinds)) or (process.end_ns, process.end_ns)
    stepping_ns = intervals.length(intervals.union(*kinds))
    return {
        "before": start_ns - process.start_ns,
        "whole": process.step_ns,
        "between": end_ns - start_ns - stepping_ns,
        "unfinished": stepping_ns - process.step_ns,
        "after": process.end_ns - end_ns,
    }


def _split(job: Job, role: Role, whole_ns: int) -> list[dict[str, Any]]:
    split: defaultdict[str, int] = defaultdict(int)
    for process in role.processes:
        if process.step_ns:
            by_span = _split_by_span(job, process)
            covers = sum(by_span.values()) >= process.step_ns / 2
            for name, ns in (by_span if covers else _split_by_phase(process)).items():
                split[name] += ns
    parts = sorted(split.items(), key=lambda part: -part[1])[:_MOST_PARTS]
    parts.append(("other", whole_ns - sum(ns for _, ns in parts)))
    return [{"name": name, "time_s": ns / 1e9} for name, ns in parts if ns >= whole_ns / 200]


def _split_by_span(job: Job, process: Process) -> dict[str, int]:
    """By the outermost spans that the user put on the main thread, within steps."""

    def outermost() -> Iterator[tuple[int, int, int]]:
        until_ns = None
        for start, end, number, tid in process.rows(model.SPANS):
            is_part = tid == main and number not in around and end - start < process.step_ns
            if is_part and (until_ns is None or start >= until_ns):
                until_ns = end
                yield start, end, number

    main = str(process.facts.get("os_pid", process.pid))
    around = _around_steps(process)
    split: defaultdict[int, int] = defaultdict(int)
    for start, end, row in intervals.pieces(outermost(), process.during(model.STEPS)):
        split[row[2]] += end - start
    functions = job.stacks.functions
    if all(functions[number].marks() for number in split):  # they are ours or torch's, and cover only parts
        return {}
    return {functions[number].name: ns for number, ns in split.items()}


def _around_steps(process: Process) -> set[int]:
    """Spans such as an epoch, which hold a whole step and more. By name, as the capture may cut one short."""
    found = set()
    steps = iter(process.rows(model.STEPS))
    step = next(steps, None)
    for start, end, number, _ in process.rows(model.SPANS):
        while step and step[0] < start:
            step = next(steps, None)
        if step and step[1] <= end and end - start >= 1.5 * (step[1] - step[0]):
            found.add(number)
    return found


def _split_by_phase(process: Process) -> dict[str, int]:
    """By the parts of a training step, and outside those by the user's larger functions."""
    split = defaultdict(int, {"wait for data": intervals.length(starvation.waits(process))})
    own: defaultdict[str, int] = defaultdict(int)
    rest = intervals.without(process.during(model.STEPS), starvation.waits(process))
    for stack, time in process.profile(rest).times.items():
        if phase := next((name for mark, name in _PHASES.items() if stack.marks & mark), None):
            split[phase] += time.wall_ns
        elif stack.own:
            own[stack.own.name] += time.wall_ns
    return split | {name: ns for name, ns in own.items() if ns >= process.step_ns / 20 and name not in split}
