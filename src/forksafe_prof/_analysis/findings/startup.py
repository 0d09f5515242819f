"""Workers that spend much of their life getting ready."""

from collections.abc import Iterator
from itertools import pairwise

from forksafe_prof._analysis import frames, model, stretches
from forksafe_prof._analysis.findings.finding import (
    Finding,
    cause_in,
    counted,
    duration,
    mostly_waits,
    percent,
)
from forksafe_prof._analysis.frames import Function
from forksafe_prof._analysis.model import Job, Process
from forksafe_prof._analysis.stacks import Profile, Stack, combined
from forksafe_prof._analysis.stretches import Stretch
from forksafe_prof._units import MS_NS, SECOND_NS

_LEAST_SHARE = 0.25
_LEAST_NS = 500 * MS_NS
_LEAST_EACH_NS = 400 * MS_NS  # a new interpreter that imports little takes less
_SLOW_ANYHOW_NS = 10 * SECOND_NS  # as with imports from a slow file system
_MANY = 20
_SLEEP_NS = 100 * MS_NS
_TASK_RUNNERS = ("mapstar", "starmapstar", "_process_chunk")


def find(job: Job) -> Iterator[Finding]:
    for parent in job.processes:
        if parent.is_helper and not parent.role.endswith("fork server"):
            continue
        # A loader's start matters only if the trainer waits for it, which is input starvation.
        children = (p for p in parent.children if p.threads and p.rank is None and not p.is_helper)
        for family in model.by_family(child for child in children if not child.is_loader):
            if len(family) > 1 and (finding := _judge(job, parent, family)):
                yield finding


def _first_task(worker: Process) -> tuple[Function | None, int, set[Function]]:
    """The first function that a pool's loop called, when it last ran, and those that were called later."""
    first, end_ns, later = None, 0, set[Function]()
    thread = worker.threads[0]
    for _, end, number, _ in thread.segments:
        stack = thread.stacks.all[number]
        if stack.task and not stack.marks & (frames.RECEIVE | frames.SEND):
            first = first or stack.task
            if stack.task == first and not later:
                end_ns = end
            else:
                later.add(stack.task)
    return first, end_ns, later


def starts(workers: list[Process]) -> dict[Process, Stretch]:
    """From each one's birth to the end of its preparation, its first imports, or the pool's initializer.

    Nothing marks an initializer. It is a function that workers call first, and that none calls after another.
    """
    tasks = {worker: _first_task(worker) for worker in workers}
    firsts = [first for first, _, later in tasks.values() if first and later]
    usual = max(set(firsts), key=firsts.count, default=None)
    is_task = any(usual in later for _, _, later in tasks.values()) or len(firsts) < 2
    initializer = None if is_task or (usual and usual.name in _TASK_RUNNERS) else usual
    found = {}
    for worker, (first, first_end_ns, _) in tasks.items():
        thread, ready_ns = worker.threads[0], worker.start_ns
        for start, end, number, _ in thread.segments:
            if thread.stacks.all[number].marks & (frames.SPAWN | frames.IMPORT):
                if start - ready_ns > max(_SLEEP_NS, (ready_ns - worker.start_ns) // 4):
                    break
                ready_ns = end
        if initializer and first == initializer:
            ready_ns = max(ready_ns, first_end_ns)
        found[worker] = (worker.start_ns, ready_ns)
    return found


def _firm_ns(worker: Process, start: Stretch) -> int:
    """CPU time, and long sleeps in the user's code, which a busy machine does not stretch."""
    if not worker.has_cpu_clock:
        waited = worker.profile([start]).where(lambda stack: stack.waits).total()
        readings = ((one[0], other[0], one[1]) for one, other in pairwise(worker.rows(model.CPU)))
        used = ((end - begin) * row[2] / 100 for begin, end, row in stretches.pieces(readings, [start]))
        return waited.wall_ns + int(sum(used))
    thread, firm_ns = worker.threads[0], 0
    for begin, end, number, cpu_ns in thread.within([start]):
        stack = thread.stacks.all[number]
        is_wanted = stack.function == stack.own or (stack.own and not stack.marks & frames.IMPORT)
        is_sleep = is_wanted and end - begin >= _SLEEP_NS and cpu_ns < (end - begin) / 50
        firm_ns += end - begin if is_sleep else cpu_ns
    return firm_ns


def _judge(job: Job, parent: Process, workers: list[Process]) -> Finding | None:
    began = starts(workers)
    spent_ns, life_ns = stretches.length(began.values()), sum(worker.life_ns for worker in workers)
    forking_ns = stretches.length(parent.rows(model.FORKS)) * len(workers) // len(parent.children)
    firm_ns = sum(_firm_ns(worker, start) for worker, start in began.items())
    cost_ns = stretches.length(stretches.union(sorted(began.values())))
    name, advice = model.name_of_family(workers), "Start workers once and keep them"
    come_and_go = len(workers) >= _MANY and life_ns / len(workers) < _LEAST_SHARE * job.duration_ns
    if come_and_go and forking_ns >= max(spent_ns, _LEAST_NS, _LEAST_SHARE * job.duration_ns):
        title = (
            f"Forking {len(workers):,} of {name} takes {percent(forking_ns / job.duration_ns)} of the time"
        )
        evidence = [
            f"{job.name_of(parent)} spent {duration(forking_ns / len(workers))} in each fork, "
            f"and a worker lived for {duration(life_ns / len(workers))}"
        ]
        advice += ". A fork takes longer the more memory the parent has."
        return Finding("worker-start-up", title, forking_ns, evidence, advice, [parent])
    is_slow = firm_ns >= _LEAST_EACH_NS * min(len(workers), _MANY / 4) or spent_ns >= _SLOW_ANYHOW_NS * len(
        workers
    )
    if not is_slow or spent_ns < _LEAST_SHARE * life_ns or cost_ns < 0.1 * job.duration_ns:
        return None

    title = f"Workers ({name}) spend {percent(spent_ns / life_ns)} of their time starting"
    evidence = [
        f"{counted(len(workers), 'worker')} took {duration(spent_ns / len(workers))} each to get ready, "
        f"and lived for {duration(life_ns / len(workers))}"
    ]
    profile = combined(worker.profile([start]) for worker, start in began.items())
    finding = Finding("worker-start-up", title, cost_ns, evidence, f"{advice}.", workers)
    if cause := cause_in(profile):
        finding.title += f", {percent(cause.share)} of that in {cause.function}"
        finding.evidence.append(cause.detail)
        finding.function = cause.function
        if not mostly_waits(cause.time):
            finding.advice = f"{advice}, or do this work once before they are forked."
    if imports := _imports(profile):
        finding.evidence.append(f"the longest imports, in all: {imports}")
        if profile.marked(frames.IMPORT).total().wall_ns > spent_ns / 2:
            finding.advice = (
                f"{advice}, import less in them, or use forkserver with set_forkserver_preload()."
            )
    return finding


def _outermost_import(stack: Stack) -> list[Function]:
    functions = stack.functions()
    first = next(index for index, function in enumerate(functions) if function.marks() & frames.IMPORT)
    return [function for function in functions[first:] if function.name == "<module>"][:1]


def _imports(profile: Profile) -> str:
    longest = list(profile.marked(frames.IMPORT).by(_outermost_import).items())[:3]
    return ", ".join(
        f"{function.file.removesuffix('/__init__.py').rpartition('/')[2]} {duration(time.wall_ns)}"
        for function, time in longest
    )
