"""Work that queues for a core: because of the job's own threads, a quota, or other work on the machine."""

import math
from collections.abc import Iterator

from forksafe_prof._report.findings import chains
from forksafe_prof._report.findings.finding import Finding, duration, percent
from forksafe_prof._report.model import Process
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.following import RUNNING, Charge, CriticalPath, largest, total_ns

KIND = "cpu-starvation"
_LEAST_SHARE = 0.3
# Busy threads to a core. Two workers waste next to nothing. Native threads spin as they wait for each other.
_TOO_MANY_WORKERS = 2.4
_TOO_MANY_THREADS = 1.4
_BUSY_SHARE = 0.25  # of the cores' time
_THROTTLED_SHARE = 0.15


def find(path: CriticalPath) -> Iterator[Finding]:
    working = [c for c in path.charges if _wants_a_core(c) and not c.end.stack.importing]
    queued_ns = sum(_queued_ns(path, charge) for charge in working)
    if not chains.is_costly(path, queued_ns):
        return
    process = largest(working, lambda charge: charge.end.member.process)
    assert process
    if _share_of_life(process, "throttled_us") >= _THROTTLED_SHARE:
        yield _throttled(path, process, working, queued_ns)
    elif finding := _too_many(path, process, working):
        yield finding
    elif _was_busy(path, process):
        others_ns = queued_ns - sum(charge.ns * _excess(path, charge) for charge in working)
        if chains.is_costly(path, others_ns, _LEAST_SHARE):
            yield _busy_machine(path, process, working, others_ns)


def notes(path: CriticalPath) -> list[str]:
    """Says that the machine was busy, even if that is no finding: it stretches every other figure."""
    process = largest(path.charges, lambda charge: charge.end.member.process)
    if not process or (share := _others_share(path, process)) < _BUSY_SHARE:
        return []
    return [
        f"the machine was busy: other work took {percent(share)} of the time of the cores that this job may "
        f"use{_on_average(process)}, so its times may be longer than on a quiet one"
    ]


def _on_average(process: Process) -> str:
    """The trace has only a sum, of which a stretch is given its share."""
    return ", on average over its whole recording" * (process.life_ns < (process.whole or process).life_ns)


def _wants_a_core(charge: Charge) -> bool:
    return charge.doing in (RUNNING, "core") or _waits_for_native(charge)


def _waits_for_native(charge: Charge) -> bool:
    return charge.doing == "lock" and charge.end.activity is Activity.WORK


def _queued_ns(path: CriticalPath, charge: Charge) -> float:
    if _waits_for_native(charge):
        return charge.ns * _excess(path, charge)
    return charge.ns if charge.doing == "core" else 0


def _threads_per_core(path: CriticalPath, charge: Charge) -> float:
    """Of the job's own, that have or want a core."""
    process = charge.end.member.process
    wanted = charge.moment.wanted.get(process.host, 0)
    on_host = wanted / path.cores.get(process.host, math.inf)
    # Workers that are pinned share fewer cores than their parent has. Only their queueing tells how many.
    is_pinned = _cores(path, process) < path.cores.get(process.host, 0) and not _was_busy(path, process)
    return max(on_host, 1 / max(charge.end.running, 1 / max(wanted, 1))) if is_pinned else on_host


def _excess(path: CriticalPath, charge: Charge) -> float:
    """The share of its time that a thread would queue if the job had the machine to itself."""
    return 1 - 1 / max(_threads_per_core(path, charge), 1)


def _share_of_life(process: Process, key: str) -> float:
    us = process.facts.get(key)
    return 1000 * us / max(process.life_ns, 1) if isinstance(us, int | float) and 0 < us < 1e15 else 0


def _others_share(path: CriticalPath, process: Process) -> float:
    return min(_share_of_life(process, "other_cpu_us") / _cores(path, process), 1)


def _cores(path: CriticalPath, process: Process) -> float:
    cores = process.facts.get("cores")
    return cores if isinstance(cores, int | float) and 0 < cores < 1e6 else path.cores.get(process.host, 1)


def _was_busy(path: CriticalPath, process: Process) -> bool:
    """If the trace does not say, that is the likeliest cause of queueing that the job does not explain."""
    if "other_cpu_us" not in process.facts:
        return True
    # All the other work may have come in this stretch.
    share = _others_share(path, process) * (process.whole or process).life_ns / max(process.life_ns, 1)
    return share >= _BUSY_SHARE / 2


def _count_of_cores(cores: float) -> str:
    return f"{cores:.3g} {'core' if cores == 1 else 'cores'}"


def _finding(path: CriticalPath, why: str, working: list[Charge], cost_ns: float, advice: str) -> Finding:
    function, inside = chains.main_function(working)
    group = largest(inside, lambda charge: charge.end.member.group)
    title = f"{chains.share_of_time(path, cost_ns)} goes to queueing for a core: {why}; "
    is_main = total_ns(inside) >= total_ns(working) / 5
    title += (
        f"{function} is starved of CPU in {group}" if is_main else f"the work of {group} is starved of CPU"
    )
    return chains.finding_of(KIND, title, cost_ns, working, advice.replace("{function}", function.name))


def _too_many(path: CriticalPath, process: Process, working: list[Charge]) -> Finding | None:
    def is_crowded(charge: Charge) -> bool:
        host = charge.end.member.process.host
        has_native = charge.moment.wanted_by_native.get(host, 0) >= charge.moment.wanted.get(host, 0) / 3
        return _threads_per_core(path, charge) >= (_TOO_MANY_THREADS if has_native else _TOO_MANY_WORKERS)

    crowded = list(filter(is_crowded, working))
    own_ns = sum(charge.ns * _excess(path, charge) for charge in crowded)
    cost_ns = min(own_ns, sum(_queued_ns(path, charge) for charge in crowded))
    if not chains.is_costly(path, cost_ns, _LEAST_SHARE):
        return None
    whole_ns, host = total_ns(crowded), process.host
    wanted = sum(charge.ns * charge.moment.wanted.get(host, 0) for charge in crowded) / whole_ns
    native = sum(charge.ns * charge.moment.wanted_by_native.get(host, 0) for charge in crowded) / whole_ns
    cores = _count_of_cores(_cores(path, process))
    why = f"{wanted:.0f} busy workers or threads share {cores}"
    advice = (
        "More workers would not help. Give the job more cores, or make {function} cheaper. Using no more "
        "workers than cores saves only their memory, start-up and switching."
    )
    if native >= wanted / 3:
        why = f"{wanted:.0f} threads share {cores}, {native:.0f} of them native (BLAS or OpenMP)"
        advice = (
            "Set OMP_NUM_THREADS, or torch.set_num_threads(), so that workers times threads is no more than "
            "the cores."
        )
    return _finding(path, why, crowded, cost_ns, advice)


def _throttled(path: CriticalPath, process: Process, working: list[Charge], cost_ns: float) -> Finding:
    why = f"its cgroup is throttled to {_count_of_cores(_cores(path, process))}"
    advice = "Raise the container's CPU limit, or make {function} cheaper. More workers would not help."
    finding = _finding(path, why, working, cost_ns, advice)
    throttled_ns = _share_of_life(process, "throttled_us") * process.life_ns
    finding.evidence.append(
        f"the quota stopped {process.role} for {duration(throttled_ns)}{_on_average(process)}"
    )
    return finding


def _busy_machine(path: CriticalPath, process: Process, working: list[Charge], cost_ns: float) -> Finding:
    advice = "Run it on a quieter machine, or on cores of its own, and trace it again."
    was = "was" if "other_cpu_us" in process.facts and not _on_average(process) else "seems to have been"
    finding = _finding(path, f"the machine {was} busy with other work", working, cost_ns, advice)
    finding.is_outside = True
    return finding
