"""How a role's time divides into steps and phases."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from forksafe_prof._report import intervals, model
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.phases import of_steps
from forksafe_prof._report.phases.over_time import large_parts, named_times, parts_of
from forksafe_prof._report.roles import Role

_MOST_PARTS = 10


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
        "split": _split(
            (named_times(of_steps.stretches(job, p)) for p in role.processes if p.step_ns), whole_ns
        ),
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


def describe_phases(job: Job, role: Role) -> list[dict[str, Any]]:
    """They divide all its time, in steps or not. Empty unless it runs a model."""
    if not any(process.runs_a_model and not process.is_loader for process in role.processes):
        return []
    parts = (large_parts(named_times(parts_of(job, p)), p.life_ns) for p in role.processes)
    return _split(parts, role.life_ns)


def _split(times_of_each: Iterable[Counter[str]], whole_ns: int) -> list[dict[str, Any]]:
    parts = sum(times_of_each, Counter[str]()).most_common(_MOST_PARTS)
    parts = [(name, ns) for name, ns in parts if ns >= whole_ns / 200 and name != "other"]
    parts.append(("other", whole_ns - sum(ns for _, ns in parts)))
    return [{"name": name, "time_s": ns / 1e9} for name, ns in parts if ns and ns >= whole_ns / 200]
