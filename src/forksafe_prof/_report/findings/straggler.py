"""The rank that the others wait for.

Ranks in lockstep all have the same step time. The late one is the one that waits least for its peers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median, median_high

from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.findings.finding import (
    Finding,
    counted,
    detail_of,
    duration,
    listed,
    mostly_waits,
    percent,
)
from forksafe_prof._report.frames import Function
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.stacks import Profile, Stack, Time

_LEAST_SHARE = 0.08
_LEAST_NS = 50 * MS_NS
# A function's total time is a sum of pieces of about this size, which sets its noise: the default sampling
# period, or for exact times a slice of the OS scheduler.
_GRAIN_NS = {model.SAMPLES: 10 * MS_NS}
_LEAST_GRAIN_NS = 3 * MS_NS
_UNRECORDED = Function("code outside spans and operators")
_MOST_KEPT = 200  # functions for each rank


@dataclass
class _Rank:
    process: Process
    whole_ns: int
    waited_ns: int
    how: str
    own: dict[Function, Time]
    kernel_ns: int

    @property
    def wait(self) -> float:
        return self.waited_ns / self.whole_ns


def find(job: Job) -> Iterator[Finding]:
    for group in _groups(job):
        # A rank whose collective kernels were lost would look like one that never waits.
        if len(peers := [process for process in group if not process.facts.get("gpu_lost")]) < 2:
            continue
        stepping = all(process.step_ns for process in peers)
        shared = (max(p.start_ns for p in peers), min(p.end_ns for p in peers))
        if stepping or shared[0] < shared[1]:
            window = None if stepping else shared
            ranks = [_measure(job, process, window) for process in peers]
            if finding := _compare(job, ranks, window):
                yield finding


def _groups(job: Job) -> Iterator[list[Process]]:
    ranks = [p for p in job.processes if p.rank is not None and p.life_ns]
    ranks = [process for process in ranks if process.step_ns] or ranks
    # Hosts that were started separately each make up their own id for the same job. So ranks are split by
    # job id only if a rank occurs twice.
    repeats = len({process.rank for process in ranks}) < len(ranks)
    jobs: dict[str, list[Process]] = {}
    for process in ranks:
        jobs.setdefault(str(process.facts.get("job")) if repeats else "", []).append(process)
    yield from (peers for peers in jobs.values() if len(peers) > 1)
    others = (p for p in job.processes if p.rank is None and p.threads and not p.is_helper)
    for family in model.by_family(others):
        if len(family) > 1 and any(next(process.marked(frames.COLLECTIVE), None) for process in family):
            yield family


def _window(process: Process, window: Interval | None) -> Iterator[Interval]:
    return iter([window]) if window else process.during(model.STEPS)


def _own_work(process: Process, window: Interval | None) -> tuple[Profile, int]:
    """A rank's own work, and how long it waited for its peers or its GPU.

    DDP waits for its all-reduce inside backward(), with no frame to say so. Time off the CPU there is a wait.
    """
    own, waited_ns = Profile(process.has_cpu_clock), 0
    for stack, time in process.profile(_window(process, window)).times.items():
        if stack.marks & (frames.COLLECTIVE | frames.GPU_SYNC):
            waited_ns += time.wall_ns
        elif _is_engine(stack):
            waited_ns += time.wall_ns - time.cpu_ns * process.has_cpu_clock
            if process.has_cpu_clock:
                own.times[stack] = Time(time.cpu_ns, time.cpu_ns, time.visits)
        elif not stack.marks & frames.IMPORT:
            own.times[stack] = time
    return own, waited_ns


def _is_engine(stack: Stack) -> bool:
    return bool(stack.marks & frames.BACKWARD) and "run_backward" in stack.function.name


def _measure(job: Job, process: Process, window: Interval | None) -> _Rank:
    def inside(found: Iterator[Interval]) -> int:
        return intervals.length(intervals.common(found, _window(process, window)))

    own, waited_ns = _own_work(process, window)
    how = "in collectives or at the end of backward()" if process.rank is not None else "at a barrier"
    work = [device.work for device in job.devices if device.owner is process]
    if on_gpu_ns := inside(intervals.union(*((row for row in rows if row[3]) for rows in work))):
        waited_ns, how = on_gpu_ns, "in collective kernels"
    elif not work and (exact_ns := inside(process.during(model.COLLECTIVES))) > waited_ns / 2:
        waited_ns, how = exact_ns, "in collectives"
    kernel_ns = inside(intervals.union(*((row for row in rows if not row[3]) for rows in work)))
    longest = dict(list(own.by_owner().items())[:_MOST_KEPT])
    if process.source == model.OPERATORS and process.main:
        known_ns = inside(intervals.union(process.main.segments, process.rows(model.COLLECTIVES)))
        unknown_ns = intervals.length(_window(process, window)) - known_ns
        longest[_UNRECORDED] = Time(unknown_ns, unknown_ns, len(process.rows(model.STEPS)))
    return _Rank(process, intervals.length(_window(process, window)), waited_ns, how, longest, kernel_ns)


def _compare(job: Job, ranks: list[_Rank], window: Interval | None) -> Finding | None:
    ranks.sort(key=lambda rank: rank.wait)
    late = ranks[0]
    # A whole host's ranks can be late, so the usual wait is the median of the half that waits most.
    top = median_high(rank.wait for rank in ranks[len(ranks) // 2 :])
    on_time = [rank for rank in ranks if rank.wait > (late.wait + top) / 2]
    gap = median(rank.wait for rank in on_time) - late.wait if on_time else 0
    cost_ns = round(gap * late.whole_ns)
    if gap < _LEAST_SHARE or cost_ns < _LEAST_NS:
        return None

    name, steps = job.name_of(late.process), 0 if window else len(late.process.rows(model.STEPS))

    def amount(ns: float) -> str:
        return duration(ns / (steps or 1))

    each = " a step" if steps else ""

    waiters = listed([job.name_of(rank.process) for rank in on_time])
    title = f"{name} is late, which costs {percent(gap)} of {'step' if steps else 'the'} time"
    evidence = [
        f"{waiters} spent {percent(gap + late.wait)} of the time {on_time[0].how}, "
        f"and {name} only {percent(late.wait)}" + (f", over {counted(steps, 'step')}" if steps else "")
    ]
    finding = Finding("straggler", title, cost_ns, evidence, "", [late.process])
    usual_kernel_ns = median(rank.kernel_ns / rank.whole_ns for rank in on_time) * late.whole_ns
    if late.kernel_ns - usual_kernel_ns >= cost_ns / 2:
        finding.title += (
            f"; its kernels take {amount(late.kernel_ns)}{each}, the others' {amount(usual_kernel_ns)}"
        )
        finding.advice = "Compare its input sizes with the others', then its GPU's clocks and other users."
    elif found := _excess(late, on_time, cost_ns):
        function, time, usual = found
        finding.title += f"; it spends {amount(time.wall_ns)}{each} in {function}"
        evidence.append(f"the others spend {amount(usual.wall_ns)}{each} in {function.name}")
        if function != _UNRECORDED:
            evidence.append(detail_of(_own_work(late.process, window)[0], function))
            finding.function = function
        finding.advice = f"{_advice(function, time)} The ranks that wait are not the problem."
    else:
        return None
    if also := [rank.process for rank in ranks[1:] if rank not in on_time]:
        finding.evidence.append(f"also late: {listed([job.name_of(process) for process in also])}")
        finding.processes += also
    return finding


def _advice(function: Function, time: Time) -> str:
    if function == _UNRECORDED:
        return "Capture again with Python stacks, which name the function."
    if mostly_waits(time):
        return f"Find what {function.name} waits for there: its storage, its shard or its host."
    return f"Even out the work that {function.name} gets, or check that host's CPUs."


def _excess(late: _Rank, on_time: list[_Rank], cost_ns: int) -> tuple[Function, Time, Time] | None:
    """The function in which the late rank differs most, by more than noise or a busy machine explains."""
    grain_ns = _GRAIN_NS.get(late.process.source, _LEAST_GRAIN_NS)
    grain_ns = max(grain_ns, late.process.blurred.period_ns if late.process.blurred else 0)

    def stands_out(ns: int, usual_ns: int, factor: float) -> bool:
        return ns >= factor * usual_ns and ns - usual_ns > 3 * math.sqrt((ns + usual_ns) * grain_ns)

    found = []
    for function, time in late.own.items():
        scaled = [(rank.own.get(function, Time()), late.whole_ns / rank.whole_ns) for rank in on_time]
        usual = Time(
            round(median(other.wall_ns * scale for other, scale in scaled)),
            round(median(other.cpu_ns * scale for other, scale in scaled)),
        )
        usual_unqueued_ns = round(median(other.unqueued_ns * scale for other, scale in scaled))
        works_more = late.process.has_cpu_clock and stands_out(time.cpu_ns, usual.cpu_ns, 1.5)
        is_repeated = time.visits >= 3 or time.wall_ns >= SECOND_NS / 2
        if is_repeated and (works_more or stands_out(time.unqueued_ns, usual_unqueued_ns, 3)):
            found.append((function, time, usual))
    if sum(time.wall_ns - usual.wall_ns for _, time, usual in found) < cost_ns / 2:
        return None
    return max(found, key=lambda item: item[1].wall_ns - item[2].wall_ns)
