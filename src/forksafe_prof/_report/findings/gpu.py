"""GPUs with nothing to run."""

from collections.abc import Iterator

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import intervals, model, thinned
from forksafe_prof._report.findings import compiling
from forksafe_prof._report.findings.finding import Finding, cause_in, counted, duration, percent, rests_on
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Device, Job, Process
from forksafe_prof._report.phases import data_waits
from forksafe_prof._report.rows import Rows

_LEAST_SHARE = 0.3
_LEAST_NS = 10 * MS_NS
_LEAST_USE = 0.05  # of the work on its process's busiest GPU; less is a stray copy or a lone tensor
_SHORT_GAP_NS = 100_000


def find(job: Job) -> Iterator[Finding]:
    most_ns: dict[Process | None, int] = {}
    for device in job.devices:
        most_ns[device.owner] = max(most_ns.get(device.owner, 0), device.busy_ns)
    families: dict[str, list[tuple[Finding, Rows]]] = {}
    for device in job.devices:
        is_used = device.busy_ns >= _LEAST_USE * most_ns[device.owner]
        if is_used and (finding := _judge(job, device)):
            family = device.owner.family if device.owner else ""
            families.setdefault(family, []).append((finding, device.shared or device.work))
    for found in families.values():
        worst = max((finding for finding, _ in found), key=lambda finding: finding.cost_ns)
        if others := len({work for _, work in found}) - 1:
            worst.evidence.append(f"so it is with {counted(others, 'other GPU')}")
        yield worst


def window(device: Device) -> Iterator[Interval]:
    """From its first work to its last, since it may not have been recorded outside that; whole steps only.

    Kineto records the GPU for all of its steps. The window is empty if work was lost.
    """
    start_ns, end_ns = device.active or intervals.extent(device.work) or (0, 0)
    if device.owner and device.owner.step_key and device.owner.step_ns:
        start_ns, end_ns = device.owner.start_ns, device.owner.end_ns
    end_ns = min(end_ns, device.known_until_ns)
    active = iter([(start_ns, end_ns)] if start_ns < end_ns else [])
    if device.owner and device.owner.step_ns:
        return intervals.common(device.owner.during(model.STEPS), active)
    return active


def gaps(device: Device) -> Iterator[Interval]:
    return intervals.without(window(device), device.shared or intervals.union(device.work))


def _unexplained(device: Device) -> Iterator[Interval]:
    """The gaps, less waits for data and for compiling. Those have findings of their own."""
    if not device.owner:
        return gaps(device)
    known = intervals.union(data_waits.waits(device.owner), compiling.waits(device.owner))
    return intervals.without(gaps(device), known)


def _judge(job: Job, device: Device) -> Finding | None:
    whole_ns, cost_ns = intervals.length(window(device)), intervals.length(_unexplained(device))
    if cost_ns < max(_LEAST_NS, _LEAST_SHARE * whole_ns):
        return None
    idle_ns, owner = intervals.length(gaps(device)), device.owner
    short_ns = intervals.length(gap for gap in _unexplained(device) if gap[1] - gap[0] < _SHORT_GAP_NS)
    whose = f" of {job.name_of(owner)}" if owner else ""
    title = f"{device.name}{whose} is idle {percent(idle_ns / whole_ns)} of the time"
    evidence = [
        f"it ran nothing for {duration(idle_ns)} of {duration(whole_ns)}, "
        f"at most {duration(max(end - start for start, end in gaps(device)))} at a time",
    ]
    if device.work:
        mean_ns = intervals.length(device.work) / len(device.work)
        evidence.append(f"its {len(device.work):,} kernels and copies took {duration(mean_ns)} on average")
    if device.shared:
        evidence.append("it takes turns with other processes, whose work does not count as idle time")
    if idle_ns > cost_ns:
        evidence.append(f"{duration(idle_ns - cost_ns)} of the idle time went in waits for data or compiling")
    advice = "Look at what the CPU does in the gaps, and overlap that with the GPU's work."
    finding = Finding("gpu-idle", title, cost_ns, evidence, advice, [owner] if owner else [])
    if short_ns > cost_ns / 2:
        finding.title += "; its kernels end sooner than the CPU can launch the next"
        finding.advice = "Launch fewer, larger kernels: a larger batch, torch.compile, or CUDA graphs."
        return finding
    seen = thinned.sharp(owner, _unexplained(device)) if owner else ()
    if owner and (cause := cause_in(owner.profile(seen), intervals.length(seen))) and cause.share >= 0.2:
        finding.title += f"; meanwhile the CPU spends {cause}"
        finding.evidence += [*rests_on(intervals.length(seen), cost_ns), cause.detail]
        finding.function = cause.function
        finding.advice = f"Speed up {cause.function.name}, or take it off the thread that launches kernels."
    return finding
