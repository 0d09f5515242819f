"""Evaluations and checkpoints that hold training up, in the words of those phases."""

from collections import Counter
from collections.abc import Iterator
from itertools import product

from forksafe_prof._report import intervals, model, thinned
from forksafe_prof._report.findings import chains
from forksafe_prof._report.findings.finding import Finding, counted, detail_of, duration, percent
from forksafe_prof._report.frames import Function
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Process
from forksafe_prof._report.path.following import CriticalPath
from forksafe_prof._report.phases import data_waits, over_time
from forksafe_prof._report.phases.of_stacks import CHECKPOINTS, EVALUATION
from forksafe_prof._report.rows import Row, Rows
from forksafe_prof._report.stacks import Profile

_LEAST_SHARE = 0.15
_ADVICE = {
    EVALUATION: "Evaluate less often, on less data, or in a process of its own.",
    CHECKPOINTS: "Save less often, save less, or write in the background.",
}


def find(path: CriticalPath) -> Iterator[Finding]:
    for family in model.by_family(filter(_trains, path.job.processes)):
        for phase in _ADVICE:
            # Often one rank does it, while the others wait for that one.
            found = {process: _in_steps(path, process, phase) for process in family}
            process = max(family, key=lambda process: intervals.length(found[process]))
            if finding := _judge(path, process, phase, found[process]):
                yield finding


def during(path: CriticalPath, process: Process) -> Iterator[Interval]:
    phases = _ADVICE if _trains(process) else ()
    return intervals.union(*(over_time.during(path.job, process, phase) for phase in phases))


def _trains(process: Process) -> bool:
    return bool(process.step_ns) and process.runs_a_model


def _in_steps(path: CriticalPath, process: Process, phase: str) -> Rows:
    """One after the last step holds no training up."""
    whole = over_time.during(path.job, process, phase)
    return Rows(process.store, intervals.common(whole, process.during(model.STEPS)))


def _judge(path: CriticalPath, process: Process, phase: str, paused: Rows) -> Finding | None:
    cost_ns = intervals.length(paused)
    waited_ns = intervals.length(intervals.common(paused, data_waits.waits(process)))
    # Starvation has a finding of its own.
    is_starved = waited_ns > max(cost_ns / 2, data_waits.LEAST_SHARE * process.step_ns)
    if is_starved or not chains.is_costly(path, cost_ns, _LEAST_SHARE):
        return None
    phases, profile = over_time.stack_phases(process), process.profile(paused)
    entries = profile.by(lambda stack: filter(None, [phases.entry_of(stack, phase) or stack.users_frame()]))
    function: Function | None = next(iter(entries), None)
    title = f"{percent(cost_ns / process.step_ns)} of step time goes to {phase}"
    title += f", in {function}" if function else ""
    usual_ns = over_time.usual_step_ns(process)
    evidence = [
        f"{_how_often(process, paused)}a usual step of {path.job.name_of(process)} takes {duration(usual_ns)}"
    ]
    if waited_ns > cost_ns / 10:
        evidence.append(f"{percent(waited_ns / cost_ns)} of it waits for data")
    # The user's function inside it, if there is one, is the one to speed up.
    inner = profile.by(lambda stack: filter(None, [phases.own_inside(stack, phase)]))
    for own, time in list(inner.items())[:1]:
        if own != function and time.wall_ns > cost_ns / 2:
            title += f"; {percent(time.wall_ns / cost_ns)} of that is in {own}"
            evidence.append(detail_of(profile, own))
            function = own
    lines = process.main.line_profile(path.job.line_stacks, paused) if process.main else Profile()
    own_lines = lines.by(lambda stack: filter(None, [stack.users_frame()]))
    line = next((line for line in own_lines if function and line[:2] == function[:2]), None)
    return Finding("slow-steps", title, cost_ns, evidence, _ADVICE[phase], [process], function, line)


def _how_often(process: Process, paused: Rows) -> str:
    """Empty if the samples are too coarse to tell one pause from another."""
    steps, cost_ns = process.rows(model.STEPS), intervals.length(paused)
    if intervals.length(thinned.sharp(process, paused)) < cost_ns:
        return ""
    by_step: Counter[Row] = Counter()
    for start, end, step in intervals.pieces(intervals.outermost(steps), paused):
        by_step[step] += end - start
    longest_ns = max(by_step.values())
    # Less is a sample that reaches into the step before.
    least_ns = min(max(longest_ns / 10, process.blurred.period_ns if process.blurred else 0), longest_ns)
    slow = sum(ns >= least_ns for ns in by_step.values())
    return (
        f"it takes {duration(cost_ns / slow)} at a time, in {slow:,} of {counted(len(steps), 'step')}, and "
    )


def advise_late_ranks(pauses: list[Finding], others: list[Finding]) -> None:
    """A rank that is late because it alone evaluates or saves has no fault of its host."""
    for pause, other in product(pauses, others):
        is_same = pause.processes[0] in other.processes and pause.weight_ns >= other.weight_ns / 2
        if other.kind == "straggler" and is_same and other.function == pause.function:
            other.advice = f"Share it among the ranks. {pause.advice}"
