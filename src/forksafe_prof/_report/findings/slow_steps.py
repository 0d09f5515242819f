"""A few steps that take far longer than the rest, as for a checkpoint."""

from collections.abc import Iterator
from itertools import islice

from forksafe_prof._report import frames, intervals, model, thinned
from forksafe_prof._report.findings import chains, pauses
from forksafe_prof._report.findings.finding import Finding, counted, duration
from forksafe_prof._report.frames import Function
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Process
from forksafe_prof._report.path.following import CriticalPath, split, total_ns
from forksafe_prof._report.phases import over_time

_LEAST_SHARE = 0.15
_LEAST_STEPS = 6
_FACTOR = 3
_RARE = 1 / 3


def find(path: CriticalPath) -> Iterator[Finding]:
    for process, slow in _costly(path):
        if not _are_blurred(process, slow):
            yield from _judge(path, process, slow)


def are_hidden(path: CriticalPath) -> bool:
    """Whether there are slow steps in which coarse samples do not show what ran."""
    return any(_are_blurred(process, slow) for process, slow in _costly(path))


def _are_blurred(process: Process, slow: list[Interval]) -> bool:
    return intervals.length(thinned.sharp(process, slow, process.descendants())) < intervals.length(slow)


def _costly(path: CriticalPath) -> Iterator[tuple[Process, list[Interval]]]:
    stepping = (p for p in path.job.processes if len(p.rows(model.STEPS)) >= _LEAST_STEPS)
    for family in model.by_family(stepping):
        # Peers have their slow steps together as a rule, so one of them stands for all.
        process = max(family, key=_longest_ns)
        steps, usual_ns = process.rows(model.STEPS), over_time.usual_step_ns(process)
        # The first step warms up.
        slow = [(start, end) for start, end in islice(steps, 1, None) if end - start > _FACTOR * usual_ns]
        cost_ns = intervals.length(slow) - len(slow) * usual_ns
        if len(slow) <= _RARE * len(steps) and chains.is_costly(path, cost_ns, _LEAST_SHARE):
            yield process, slow


def _longest_ns(process: Process) -> int:
    return max(int(end - start) for start, end in process.rows(model.STEPS))


def _starts_loader_workers(function: Function) -> bool:
    return function.name == "_MultiProcessingDataLoaderIter.__init__"


def _judge(path: CriticalPath, process: Process, slow: list[Interval]) -> Iterator[Finding]:
    steps, usual_ns = process.rows(model.STEPS), over_time.usual_step_ns(process)
    cost_ns = intervals.length(slow) - len(slow) * usual_ns
    during, stepping = path.moments_in(slow), path.moments_in(process.during(model.STEPS))
    ordinary = (c for c in path.charges if c.moment in stepping and c.moment not in during)
    usual = {
        function: total_ns(found) for function, found in split(ordinary, lambda c: c.end.function).items()
    }
    # Queueing for a core makes any step slow. Compiling and a model's pauses have findings of their own,
    # and the saving of operators is our time and not the program's.
    paused = path.moments_in(intervals.union(pauses.during(path, process), process.rows(model.SAVES)))
    candidates = (
        c
        for c in path.charges
        if c.moment in during
        and c.moment not in paused
        and c.doing != "core"
        and not c.end.stack.marks & frames.COMPILE
    )
    inside = split(candidates, lambda charge: charge.end.function)
    scale = len(slow) / (len(steps) - len(slow))
    excess = {
        function: total_ns(found) - scale * usual.get(function, 0) for function, found in inside.items()
    }
    if sum(excess.values()) < cost_ns / 2:
        return
    function = max(excess, key=excess.__getitem__)
    starting = (c for c in inside[function] if any(map(_starts_loader_workers, c.end.stack.functions())))
    is_start = total_ns(starting) > total_ns(inside[function]) / 2
    doing = "starts a DataLoader's workers" if is_start else chains.usual_doing(inside[function])
    title = (
        f"{counted(len(slow), 'slow step')} of {len(steps):,} cost{'s' * (len(slow) == 1)} "
        f"{chains.share_of_time(path, cost_ns)}; most of the extra time is in {function}, "
        f"which {doing}"
    )
    advice = (
        f"Do {function.name} less often, make it cheaper, or move it off the loop, to a thread or process."
    )
    if is_start:
        advice = "Give the DataLoader persistent_workers=True."
    elif process.source == model.OPERATORS:
        advice = f"Capture again with Python stacks, to see what runs {function.name} in those steps."
    finding = chains.finding_of("slow-steps", title, cost_ns, inside[function], advice)
    finding.evidence.insert(
        0,
        f"they take {duration(intervals.length(slow) / len(slow))} each, "
        f"and a usual step of {path.job.name_of(process)} takes {duration(usual_ns)}",
    )
    yield finding
