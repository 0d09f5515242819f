"""One module for each kind of finding. docs/report.md lists the thresholds past which each is reported."""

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
from forksafe_prof._report.path.following import CriticalPath

# These find the end of a chain: why the work that others wait for is slow.
_ROOT_CAUSES = (hangs, contention, cores, event_loop, passing)
# These know who waits, and need no states, so they also serve Kineto's traces.
_SHAPES = (straggler, compiling, startup, garbage_collection, gpu)
# These would tell of the same function again, in more general words.
_GENERAL = (pools, late_peers, stages, slow_steps)


def find_all(path: CriticalPath) -> list[Finding]:
    """Losses, the most costly first; then what takes time and is no loss; then what the trace lacks."""
    causes = [finding for kind in _ROOT_CAUSES for finding in kind.find(path)]
    found = [*causes, *starvation.find(path), *(it for kind in _SHAPES for it in kind.find(path.job))]
    paused = list(pauses.find(path))
    pauses.advise_late_ranks(paused, found)
    found += paused
    for finding in (finding for kind in _GENERAL for finding in kind.find(path)):
        if not any(_explains(other, finding) and other.function == finding.function for other in found):
            found.append(finding)

    def order(finding: Finding) -> tuple[bool, int, bool]:
        """A root cause goes before the waits that it brings about, though those are longer."""
        is_cause = finding in causes
        effects = (other.cost_ns for other in found if other not in causes and _explains(finding, other))
        return finding.is_outside, -max([finding.cost_ns, *(effects if is_cause else ())]), not is_cause

    found += memory.find(path.job)
    found = sorted(found, key=order)
    return [*found, *hot_spots.find(path, found), *missing.find(path.job)]


def _explains(cause: Finding, effect: Finding) -> bool:
    is_related = cause.function == effect.function or set(cause.processes) & set(effect.processes)
    return bool(is_related) and not cause.is_outside and cause.cost_ns >= effect.cost_ns / 2
