"""Where the time goes when none is lost."""

from collections import Counter
from collections.abc import Iterable, Iterator

from forksafe_prof._report import frames, intervals, model, thinned
from forksafe_prof._report.findings import chains
from forksafe_prof._report.findings.finding import Finding, duration, listed, percent
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Device
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.following import Charge, CriticalPath, largest, split, total_ns
from forksafe_prof._report.phases import over_time

KIND = "hot-spot"
_MOST = 3
_LEAST_SHARE = 0.2  # for any but the first
_LEAST_WORK = 0.05
_BUSY_GPU = 0.7
_LONGEST_KERNEL = 100
_ADVICE = {
    "computes": "Make {} do less, or spread it over more cores.",
    "runs": "Make {} do less.",
    "awaits": "Make what {} awaits faster, or await less of it, or more at once.",
    "sleeps": "Sleep less in {}, or overlap its waits with threads or asyncio.",
    "waits for a socket": "Make fewer calls from {}, or overlap them with threads or asyncio.",
    "waits for the disk": "Read or write in larger pieces in {}, sync less often, or use a faster disk.",
    "waits for the child": "Make the program that {} runs faster, run it less often, or run several at once.",
    "queues for a core": "Make {} do less, or give the job more cores. More workers would not help.",
    "passes data": "Send less in {}: a file name or shared memory, not the contents.",
}


def find(
    path: CriticalPath, losses: list[Finding], lost: float, of_gpus: Iterable[Finding]
) -> Iterator[Finding]:
    """Beside losses, only what takes much time and is named by none. `lost` is the top one's share."""
    whole_ns = path.job.duration_ns
    if lost > 1 / 2 or not whole_ns:
        return
    named = " ".join(finding.title for finding in losses if finding.cost_ns)
    on_gpu = list(of_gpus)
    found = sorted([*_functions(path, losses), *on_gpu], key=lambda finding: -finding.weight_ns)
    if not (lost or on_gpu) and (not found or total_ns(path.charges) < whole_ns / 2):
        found.insert(0, _unrecorded(path))
    for index, finding in enumerate(found[:_MOST]):
        is_large = finding.weight_ns >= _LEAST_SHARE * whole_ns or not (index or lost)
        if is_large and not (finding.function and str(finding.function) in named):
            yield finding


def _functions(path: CriticalPath, losses: list[Finding]) -> Iterator[Finding]:
    working = [charge for charge in path.charges if not _awaits_requests(charge)]
    idle_ns = total_ns(path.charges) - total_ns(working)
    if total_ns(c for c in working if not c.end.stack.importing) < _LEAST_WORK * idle_ns:
        working, idle_ns = path.charges, 0
    if any(finding.kind == "input-starvation" for finding in losses):
        working = [c for c in working if not c.states()[0].stack.marks & frames.WAIT_FOR_BATCH]
    by_function = split(working, lambda charge: charge.end.stack.importing or charge.end.function)
    for index, (function, charges) in enumerate(list(by_function.items())[:_MOST]):
        finding = _explain(path, function, charges)
        if not index and total_ns(charges) < _LEAST_SHARE * total_ns(working):
            finding = _spread(path, working, finding) or finding
        if not index and idle_ns >= _LEAST_SHARE * path.job.duration_ns:
            finding.evidence.append(f"for {chains.share_of_time(path, idle_ns)} it has nothing to do")
        yield finding


def _awaits_requests(charge: Charge) -> bool:
    """For a service, what matters is where the rest of its time goes."""
    listeners = (state for state in charge.moment.all_states() if state.wait == "socket")
    return charge.is_idle and (not charge.end.stack.own or any(listeners))


def _spread(path: CriticalPath, working: list[Charge], top: Finding) -> Finding | None:
    """Where no function takes much by itself: the innermost own one that takes half with its callees."""
    times: dict[Function, float] = {}
    for stack, charges in split(working, lambda charge: charge.end.stack).items():
        ns = total_ns(charges)
        for function in dict.fromkeys(filter(Function.is_own_code, stack.functions())):
            times[function] = times.get(function, 0) + ns
    half_ns = total_ns(working) / 2
    large = [function for function in reversed(times) if times[function] > half_ns]
    if not (caller := min(large, key=times.__getitem__, default=None)) or not top.function:
        return None
    ns = round(times[caller])
    title = f"{chains.share_of_time(path, ns)} goes to {caller} and the many functions that it calls"
    evidence = [f"the largest of any is {top.function}, with {chains.share_of_time(path, top.cost_ns)}"]
    advice = "No one function stands out. The tables and the flame graph show how the time divides."
    return Finding(KIND, title, ns, evidence, advice, top.processes, caller)


def _unrecorded(path: CriticalPath) -> Finding:
    ns = path.job.duration_ns - total_ns(path.charges)
    title = (
        f"{chains.share_of_time(path, ns)} goes to code of which this trace has no stack, span or operator"
    )
    is_sampled = any(process.source == model.SAMPLES for process in path.job.processes)
    advice = "Capture for longer" if is_sampled else "Capture again with Python stacks"
    return Finding(KIND, title, ns, [], f"{advice}, to name the function.")


def busy_gpu(path: CriticalPath) -> Iterator[Finding]:
    """While a GPU always has work, what the CPU does says little. A collective kernel only waits."""

    def busy_ns(device: Device) -> int:
        return intervals.length(intervals.union(row for row in device.work if not row[3]))

    device = max(path.job.devices, key=busy_ns, default=None)
    if not device or (ns := busy_ns(device)) <= _BUSY_GPU * path.job.duration_ns:
        return
    times: Counter[int] = Counter()
    for start, end, number, is_collective, *_ in device.work:
        times[number] += 0 if is_collective else end - start
    ((number, longest_ns),) = times.most_common(1)
    name = path.job.stacks.functions[number].name[:_LONGEST_KERNEL]
    title = f"{device.name} is busy for {chains.share_of_time(path, ns)}, longest in {name}"
    evidence = [f"that takes {percent(longest_ns / times.total())} of the time of its kernels and copies"]
    advice = "Only less work on the GPU, or faster kernels, would speed this up."
    yield Finding(KIND, title, ns, evidence, advice, [device.owner] if device.owner else [])


def _explain(path: CriticalPath, function: Function, charges: list[Charge]) -> Finding:
    ns, doing = total_ns(charges), chains.usual_doing(charges)
    group, in_group = next(iter(split(charges, lambda charge: charge.end.member.group).items()))
    is_import = function == charges[0].end.stack.importing
    title = f"{chains.share_of_time(path, ns)} goes to {function}"
    title += f" in {group}" if is_import else f", which {doing} in {group}"
    # Calling a server less often helps as much as speeding it up.
    if call := next(iter(split(charges, _client_of).items()), None):
        title += f", while {call[0]} waits for its answer" * (total_ns(call[1]) > ns / 2)
    advice = next(
        (text for start, text in _ADVICE.items() if doing.startswith(start)), "See what {} waits for."
    )
    advice = "Import it only where it is needed." if is_import else advice.replace("{}", function.name)
    # An import has many importers. The line that is shown must be one of the group that the title names.
    finding = chains.finding_of(KIND, title, ns, in_group if is_import else charges, advice)
    if is_import:
        finding.function = function
        finding.evidence.pop()
    elif callers := _callers(function, charges):
        finding.evidence.append(f"it is called from {listed(callers, 3)}")
    if not is_import:
        _tell_parts(finding, charges)
    finding.evidence += _outside_steps(path, charges)
    return finding


def _tell_parts(finding: Finding, charges: list[Charge]) -> None:
    """Under a framework, the user's one line that calls it holds all the phases."""
    process = charges[0].end.member.process
    if not process.runs_a_model:
        return
    phases, whole_ns = over_time.stack_phases(process), total_ns(charges)
    own = (charge for charge in charges if charge.end.member.thread is process.main)
    shares = {
        name: total_ns(it) / whole_ns
        for name, it in split(own, lambda c: phases.name_of(c.end.stack)).items()
    }
    names = [name for name, share in shares.items() if share >= _LEAST_WORK]
    if len(names) > 1:
        finding.evidence.append(
            "of that time: " + ", ".join(f"{name} {percent(shares[name])}" for name in names)
        )
        finding.advice = (
            f"Begin with {names[0]}, its largest part. The tables by module and, with --ops, by operator "
            "show what takes the time."
        )


def _client_of(charge: Charge) -> Function | None:
    call = charge.link(Activity.SOCKET)
    return call[0].waiter.function if call else None


def _callers(function: Function, charges: list[Charge]) -> list[str]:
    """The user's own, from the nearest."""
    stack = largest(charges, lambda charge: charge.end.stack)
    assert stack
    own = (f for f in reversed(stack.functions()) if f.is_own_code() and f != function)
    return [] if stack.marks & frames.IMPORT else list(map(str, dict.fromkeys(own)))


def _outside_steps(path: CriticalPath, charges: list[Charge]) -> list[str]:
    process = charges[0].end.member.process
    if not process.step_ns:
        return []
    first_ns = next(iter(process.rows(model.STEPS)))[0]
    last_ns = max(end for _, end in process.rows(model.STEPS))
    parts = {
        "before the first step": total_ns(c for c in charges if c.moment.time_ns < first_ns),
        "after the last whole step": total_ns(c for c in charges if c.moment.time_ns > last_ns),
    }
    whole_ns = total_ns(charges)
    # Steps outside the stretch, or left out, may be the first and the last.
    if process.life_ns < (process.whole or process).life_ns or thinned.lost_steps(process):
        return []
    return [
        f"{percent(ns / whole_ns)} of its {duration(whole_ns)} comes {when}"
        for when, ns in parts.items()
        if ns > whole_ns / 2
    ]
