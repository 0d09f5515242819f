"""One module for each kind of finding. docs/report.md lists the thresholds past which each is reported."""

from collections.abc import Callable
from types import ModuleType

from forksafe_prof._report.findings import (
    compiling,
    contention,
    cores,
    event_loop,
    garbage_collection,
    gpu,
    hangs,
    hot_spots,
    late_peers,
    memory,
    missing,
    passing,
    pauses,
    pools,
    slow_steps,
    stages,
    startup,
    starvation,
    straggler,
)
from forksafe_prof._report.findings.finding import Finding
from forksafe_prof._report.findings.recent import Finder, Judge
from forksafe_prof._report.path.following import CriticalPath
from forksafe_prof._report.thinned import Need, Recent, lacks

# These find the end of a chain: why the work that others wait for is slow.
_ROOT_CAUSES = (hangs, contention, cores, event_loop, passing)
# These know who waits, and need no states, so they also serve Kineto's traces.
_SHAPES = (straggler, compiling, startup, garbage_collection, gpu)
# These would tell of the same function again, in more general words.
_GENERAL = (pools, late_peers, stages, slow_steps)

# For a thinned trace: the details that each needs besides stacks.
_NEEDS = dict.fromkeys((starvation, garbage_collection, pauses, slow_steps), Need.LOOP)
_NEEDS |= {straggler: Need.LOOP | Need.GPU, gpu: Need.LOOP | Need.GPU, startup: Need.FORKS}
# These go by lengths or order, which coarse samples can hide. Each has a quick test of whether to look.
_MAY_BE_HIDDEN: dict[ModuleType, Callable[[CriticalPath], bool]] = {
    pools: pools.has_idle_workers,
    startup: lambda path: any(len(group.processes) > group.size for group in path.groups),
    pauses: slow_steps.are_hidden,
    slow_steps: slow_steps.are_hidden,
}


def find_all(path: CriticalPath, recent: Recent | None) -> list[Finding]:
    """Losses, the most costly first; then what takes time and is no loss; then what the trace lacks."""
    judge = Judge(path, recent)

    def find(*kinds: ModuleType) -> list[Finding]:
        return [
            finding
            for kind in kinds
            for finding in judge.find(_finder(kind), _NEEDS.get(kind, Need.STACKS), _MAY_BE_HIDDEN.get(kind))
        ]

    causes = find(*_ROOT_CAUSES)
    found = [*causes, *find(starvation, *_SHAPES)]
    paused = find(pauses)
    pauses.advise_late_ranks(paused, found)
    found += paused
    for finding in find(*_GENERAL):
        if not any(_explains(other, finding) and other.function == finding.function for other in found):
            found.append(finding)

    def order(finding: Finding) -> tuple[bool, int, bool]:
        """A root cause goes before the waits that it brings about, though those are longer."""
        is_cause = finding in causes
        effects = (other.weight_ns for other in found if other not in causes and _explains(finding, other))
        return finding.is_outside, -max([finding.weight_ns, *(effects if is_cause else ())]), not is_cause

    found += memory.find(path.job)
    found = sorted(found, key=order)
    return [*found, *_hot_spots(judge, path, found), *missing.find(path.job)]


def _finder(kind: ModuleType) -> Finder:
    return lambda path: kind.find(path.job if kind in _SHAPES else path)


def _hot_spots(judge: Judge, path: CriticalPath, losses: list[Finding]) -> list[Finding]:
    lost = max((finding.weight_ns for finding in losses), default=0) / max(path.job.duration_ns, 1)
    if not lacks(path.job.processes, Need.STACKS):
        return list(hot_spots.find(path, losses, lost, judge.find(hot_spots.busy_gpu, Need.GPU)))
    if judge.recent_path:
        return judge.find(lambda recent: hot_spots.find(recent, losses, lost, hot_spots.busy_gpu(recent)))
    # The calls that were kept have their true times, but the gaps between them say nothing.
    found = [finding for finding in hot_spots.find(path, losses, lost, ()) if finding.function]
    for finding in found:
        finding.evidence.append("that includes the short calls in it that were left out")
    return found


def _explains(cause: Finding, effect: Finding) -> bool:
    is_related = cause.function == effect.function or set(cause.processes) & set(effect.processes)
    return bool(is_related) and not cause.is_outside and cause.weight_ns >= effect.weight_ns / 2
