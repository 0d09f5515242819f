"""Workers that spend much of their life getting ready."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise

from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._report import frames, intervals, model, thinned
from forksafe_prof._report.findings.finding import (
    Finding,
    cause_in,
    counted,
    duration,
    mostly_waits,
    percent,
)
from forksafe_prof._report.frames import Function
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.stacks import combined

_LEAST_SHARE = 0.25
_LEAST_NS = 500 * MS_NS
_LEAST_EACH_NS = 400 * MS_NS  # a new interpreter that imports little takes less
_SLOW_ANYHOW_NS = 10 * SECOND_NS  # as with imports from a slow file system
_MANY = 20
_SLEEP_NS = 100 * MS_NS
_TASK_RUNNERS = ("mapstar", "starmapstar", "_process_chunk")
_MAPS = ("map", "starmap", "next", "result_iterator")
_INITIALIZER_NAME = re.compile(r"(^|_)(init|initiali[sz]er?|set_?up)(_|$)")


def find(job: Job) -> Iterator[Finding]:
    for parent in job.processes:
        if parent.is_helper and not parent.role.endswith("fork server"):
            continue
        # A loader's start matters only if the trainer waits for it, which is input starvation.
        children = (p for p in parent.children if p.threads and p.rank is None and not p.is_helper)
        for family in model.by_family(child for child in children if not child.is_loader):
            # The edge of a stretch is no start. Folded workers' starts cannot be told apart.
            workers = [worker for worker in family if worker.start_ns == worker.recorded[0]]
            if (
                len(workers) > 1
                and all(it.count == 1 for it in family)
                and (finding := _judge(job, parent, workers))
            ):
                yield finding


@dataclass
class _LoopCalls:
    """What a pool's loop called in one worker."""

    first: Function | None = None  # its first call, if that came before any receive
    first_run: Interval = (0, 0)
    tasks: set[Function] = field(default_factory=set)  # called after a receive, or after another function
    saw_start: bool = False  # the worker was recorded before its first call


def _calls_of(worker: Process) -> _LoopCalls:
    calls, thread, is_serving = _LoopCalls(), worker.threads[0], False
    for start, end, number, _ in thread.segments:
        task = thread.stacks.all[number].task
        if not task:
            calls.saw_start |= not calls.first
        elif task in calls.tasks:
            continue
        elif task.marks() & (frames.RECEIVE | frames.SEND):  # the loop's own, not one in an initializer
            is_serving = True
        elif _is_housekeeping(task):
            continue
        elif is_serving or task.name in _TASK_RUNNERS or calls.first not in (None, task):
            is_serving = True
            calls.tasks.add(task)
        else:
            calls.first_run = (calls.first_run[0] if calls.first else start, end)
            calls.first = task
    return calls


def _is_housekeeping(function: Function) -> bool:
    """The loop also calls built-ins, closes pipes and logs."""
    is_the_pools = "multiprocessing/" in function.file or function.is_in("concurrent/futures/process.py")
    return function.name not in _TASK_RUNNERS and (not function.file or is_the_pools)


def _called_before_the_loop(job: Job, workers: Iterable[Process]) -> set[tuple[str, str]]:
    """Names and files. A pool's worker calls its initializer on a line above those that get and run tasks."""
    lines: dict[tuple[str, str], int] = {}
    last = 0
    for number in {row[model.LINE_STACK] for worker in workers for row in worker.threads[0].states}:
        stack = loop = job.line_stacks.all[number]
        while loop.task and loop.parent:
            loop = loop.parent
        if not (task := stack.task) or not loop.function.line:
            continue
        lines[task[:2]] = max(lines.get(task[:2], 0), loop.function.line)
        is_task = task.is_own_code() and task.short_name != "__del__"  # which runs below the task's line
        if is_task or task.name in _TASK_RUNNERS or task.marks() & frames.RECEIVE:
            last = max(last, loop.function.line)
    return {name for name, line in lines.items() if line < last}


def _initializer(job: Job, calls: dict[Process, _LoopCalls]) -> Function | None:
    """A trace does not name it. It is a function that workers call before they receive work, never after."""
    before = _called_before_the_loop(job, calls)
    if found := next((one.first for one in calls.values() if one.first and one.first[:2] in before), None):
        return found
    # The rest goes by the order of calls from the very first, which a stretch or coarse samples can miss.
    calls = {it: one for it, one in calls.items() if it.start_ns == it.recorded[0] and not it.blurred}
    firsts = [one.first for one in calls.values() if one.first and one.tasks]
    tasks = {task for one in calls.values() for task in one.tasks}
    usual = max(firsts, key=Counter(firsts).__getitem__, default=None)
    if not usual or usual in tasks or len(firsts) < 2:
        return None
    if _INITIALIZER_NAME.search(usual.short_name):
        return usual
    worker, one = next((worker, one) for worker, one in calls.items() if one.first == usual)
    if worker.source == model.CALLS and one.saw_start:
        return usual
    # Samples miss most receives, so this could also be the first of two kinds of task. But map() runs every
    # task through one of _TASK_RUNNERS. A function outside those that keeps a map() waiting is no task.
    is_mapped = all(task.name in _TASK_RUNNERS for task in tasks)
    return usual if is_mapped and _waits_in_map(worker.parent, one.first_run) else None


def _waits_in_map(parent: Process | None, window: Interval) -> bool:
    if parent and parent.role.endswith("fork server"):
        parent = parent.parent
    waiting = combined(thread.profile([window]) for thread in (parent.threads if parent else ()))
    mapping = waiting.marked(frames.POOL_WAIT).where(
        lambda stack: any(f.short_name in _MAPS and not f.is_own_code() for f in stack.functions())
    )
    return mapping.total().wall_ns > (window[1] - window[0]) / 2


def starts(job: Job, workers: list[Process]) -> dict[Process, Interval]:
    """From each one's birth to the end of its preparation, its first imports, or the pool's initializer."""
    calls = {worker: _calls_of(worker) for worker in workers}
    initializer = _initializer(job, calls)
    found = {}
    for worker, one in calls.items():
        thread, ready_ns = worker.threads[0], worker.start_ns
        for start, end, number, _ in thread.segments:
            if start - ready_ns > max(_SLEEP_NS, (ready_ns - worker.start_ns) // 4):
                break
            if thread.stacks.all[number].marks & (frames.SPAWN | frames.IMPORT):
                ready_ns = end
        if initializer and one.first == initializer:
            ready_ns = max(ready_ns, one.first_run[1])
        found[worker] = (worker.start_ns, ready_ns)
    return found


def _certain_ns(worker: Process, start: Interval) -> int:
    """The part of a start that an idle machine would take too: CPU time, and the user's long sleeps."""
    if not worker.has_cpu_clock:
        waited = worker.profile([start]).where(lambda stack: stack.waits).total()
        readings = ((one[0], other[0], one[1]) for one, other in pairwise(worker.rows(model.CPU)))
        used = ((end - begin) * row[2] / 100 for begin, end, row in intervals.pieces(readings, [start]))
        return waited.wall_ns + int(sum(used))
    thread, certain_ns = worker.threads[0], 0
    sleeps = []
    for begin, end, number, cpu_ns in thread.within([start]):
        stack = thread.stacks.all[number]
        is_wanted = stack.function == stack.own or (stack.own and not stack.marks & frames.IMPORT)
        if is_wanted and end - begin >= _SLEEP_NS and cpu_ns < (end - begin) / 50:
            sleeps.append((begin, end))
        else:
            certain_ns += cpu_ns
    asleep = thread.profile(sleeps).total()
    return certain_ns + asleep.unqueued_ns


def _judge(job: Job, parent: Process, workers: list[Process]) -> Finding | None:
    began = starts(job, workers)
    spent_ns, life_ns = intervals.length(began.values()), intervals.length(it.recorded for it in workers)
    forking_ns = (
        intervals.length(parent.rows(model.FORKS)) * len(workers) // sum(it.count for it in parent.children)
    )
    certain_ns = sum(_certain_ns(worker, start) for worker, start in began.items())
    cost_ns = intervals.length(intervals.union(sorted(began.values())))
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
    least_ns = _LEAST_EACH_NS * min(len(workers), _MANY / 4)
    is_slow = certain_ns >= least_ns or spent_ns >= _SLOW_ANYHOW_NS * len(workers)
    if spent_ns < sum(thinned.shortest_ns(worker, worker.start_ns) for worker in workers):
        return None
    if not is_slow or spent_ns < _LEAST_SHARE * life_ns or cost_ns < 0.1 * job.duration_ns:
        return None

    title = f"Workers ({name}) spend {percent(spent_ns / life_ns)} of their time starting"
    evidence = [
        f"{counted(len(workers), 'worker')} took {duration(spent_ns / len(workers))} each to get ready, "
        f"and lived for {duration(life_ns / len(workers))}"
    ]
    profile = combined(worker.profile([start]) for worker, start in began.items())
    finding = Finding("worker-start-up", title, cost_ns, evidence, f"{advice}.", workers)
    imports = profile.by(lambda stack: filter(None, [stack.importing]))
    is_importing = profile.marked(frames.IMPORT).total().wall_ns > spent_ns / 2
    cause = cause_in(profile)
    if is_importing and imports and not (cause and cause.function.is_own_code()):
        # The package that the user asked for, and not the largest of those that it brings in.
        finding.function, time = next(iter(imports.items()))
        finding.title += f", {percent(time.wall_ns / spent_ns)} of that in {finding.function}"
    elif cause:
        finding.title += f", {percent(cause.share)} of that in {cause.function}"
        finding.evidence.append(cause.detail)
        finding.function = cause.function
        if not mostly_waits(cause.time):
            finding.advice = f"{advice}, or do this work once before they are forked."
    if imports:
        longest = (
            f"{function.name} {duration(time.wall_ns)}" for function, time in islice(imports.items(), 3)
        )
        finding.evidence.append(f"the longest imports, in all: {', '.join(longest)}")
    if is_importing:
        finding.advice = f"{advice}, import less in them, or use forkserver with set_forkserver_preload()."
    return finding
