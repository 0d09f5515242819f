"""Work that queues for a core: because of the job's own threads, a quota, or other work on the machine."""

from collections.abc import Iterator

from forksafe_prof._report.findings import chains
from forksafe_prof._report.findings.finding import Finding, duration, percent
from forksafe_prof._report.model import Process
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.following import RUNNING, Charge, CriticalPath, largest, total_ns

KIND = "cpu-starvation"
_LEAST_SHARE = 0.3
# Two workers to a core waste next to nothing. Native threads spin as they wait for each other, and do.
_LEAST_SHARE_FOR_WORKERS = 0.58
_BUSY_SHARE = 0.25  # of the cores' time
_THROTTLED_SHARE = 0.15


def find(path: CriticalPath) -> Iterator[Finding]:
    working = [charge for charge in path.charges if _wants_a_core(charge)]
    queued_ns = sum(_queued_ns(path, charge) for charge in working)
    if not chains.is_costly(path, queued_ns, _LEAST_SHARE):
        return
    process = largest(working, lambda charge: charge.end.member.process)
    assert process
    own_ns = min(sum(charge.ns * _excess(path, charge) for charge in working), queued_ns)
    if _share_of_life(process, "throttled_us") >= _THROTTLED_SHARE:
        yield _throttled(path, process, working, queued_ns)
    elif not _was_busy(path, process):
        yield from _too_many(path, process, working, queued_ns)
    elif own_ns >= queued_ns / 2 and (found := list(_too_many(path, process, working, own_ns))):
        yield from found
    elif chains.is_costly(path, queued_ns - own_ns):
        yield _busy_machine(path, process, working, queued_ns - own_ns)


def notes(path: CriticalPath) -> list[str]:
    """Says that the machine was busy, even if that is no finding: it stretches every other figure."""
    process = largest(path.charges, lambda charge: charge.end.member.process)
    if not process or (share := _others_share(path, process)) < _BUSY_SHARE:
        return []
    return [
        f"the machine was busy: other work took {percent(share)} of the time of the cores that this job may "
        "use, so its times may be longer than on a quiet one"
    ]


def _wants_a_core(charge: Charge) -> bool:
    return charge.doing in (RUNNING, "core") or _waits_for_native(charge)


def _waits_for_native(charge: Charge) -> bool:
    return charge.doing == "lock" and charge.end.activity is Activity.WORK


def _queued_ns(path: CriticalPath, charge: Charge) -> float:
    if _waits_for_native(charge):
        return charge.ns * _excess(path, charge)
    return charge.ns if charge.doing == "core" else 0


def _excess(path: CriticalPath, charge: Charge) -> float:
    """The share of its time that a thread would queue if the job had the machine to itself."""
    host = charge.end.member.process.host
    return max(1 - path.cores.get(host, 1e9) / max(charge.moment.wanted.get(host, 0), 1e-9), 0)


def _share_of_life(process: Process, key: str) -> float:
    us = process.facts.get(key)
    return 1000 * us / max(process.life_ns, 1) if isinstance(us, int | float) and 0 < us < 1e15 else 0


def _others_share(path: CriticalPath, process: Process) -> float:
    return min(_share_of_life(process, "other_cpu_us") / _cores(path, process), 1)


def _cores(path: CriticalPath, process: Process) -> float:
    cores = process.facts.get("cores")
    return cores if isinstance(cores, int | float) and 0 < cores < 1e6 else path.cores.get(process.host, 1)


def _was_busy(path: CriticalPath, process: Process) -> bool:
    """A trace that does not say is taken to be from a busy machine: then only its own threads are blamed."""
    return "other_cpu_us" not in process.facts or _others_share(path, process) >= _BUSY_SHARE / 2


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


def _too_many(
    path: CriticalPath, process: Process, working: list[Charge], cost_ns: float
) -> Iterator[Finding]:
    queued = [charge for charge in working if _queued_ns(path, charge)]
    whole_ns, host = sum(charge.ns for charge in queued), process.host
    wanted = sum(c.ns * c.moment.wanted.get(host, 0) for c in queued) / whole_ns
    native = sum(c.ns * c.moment.wanted_by_native.get(host, 0) for c in queued) / whole_ns
    cores = _count_of_cores(_cores(path, process))
    if native >= wanted / 3:
        why = f"{wanted:.0f} threads share {cores}, {native:.0f} of them native (BLAS or OpenMP)"
        advice = (
            "Set OMP_NUM_THREADS, or torch.set_num_threads(), so that workers times threads is no more than "
            "the cores."
        )
        if chains.is_costly(path, cost_ns, _LEAST_SHARE):
            yield _finding(path, why, working, cost_ns, advice)
    elif chains.is_costly(path, cost_ns, _LEAST_SHARE_FOR_WORKERS):
        advice = (
            "More workers would not help. Use no more than there are cores, give the job more cores, or make "
            "{function} cheaper."
        )
        yield _finding(path, f"{wanted:.0f} busy workers or threads share {cores}", working, cost_ns, advice)


def _throttled(path: CriticalPath, process: Process, working: list[Charge], cost_ns: float) -> Finding:
    why = f"its cgroup is throttled to {_count_of_cores(_cores(path, process))}"
    advice = "Raise the container's CPU limit, or make {function} cheaper. More workers would not help."
    finding = _finding(path, why, working, cost_ns, advice)
    throttled_ns = _share_of_life(process, "throttled_us") * process.life_ns
    finding.evidence.append(f"the quota stopped {process.role} for {duration(throttled_ns)}")
    return finding


def _busy_machine(path: CriticalPath, process: Process, working: list[Charge], cost_ns: float) -> Finding:
    advice = "Run it on a quieter machine, or on cores of its own, and trace it again."
    was = "was" if "other_cpu_us" in process.facts else "seems to have been"
    finding = _finding(path, f"the machine {was} busy with other work", working, cost_ns, advice)
    finding.is_outside = True
    return finding
