"""Time lost to torch.compile: in the pool's queue, in its workers, and in compilers."""

import heapq
from collections import Counter
from collections.abc import Iterator

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.findings.finding import Finding, cause_in, counted, duration, percent
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job, Process

_LEAST_SHARE = 0.1
_LEAST_NS = 500 * MS_NS


def find(job: Job) -> Iterator[Finding]:
    for family in model.by_family(p for p in job.processes if not _serves_a_compile(p)):
        lost_ns, index = max((intervals.length(waits(process)), i) for i, process in enumerate(family))
        if lost_ns >= _LEAST_NS and lost_ns >= _LEAST_SHARE * family[index].life_ns:
            yield _explain(job, family[index], lost_ns)


def _serves_a_compile(process: Process) -> bool:
    return process.is_helper or bool(process.parent and "compile " in process.parent.role)


def waits(process: Process) -> Iterator[Interval]:
    return intervals.union(process.marked(frames.COMPILE), process.rows(model.COMPILING))


def _explain(job: Job, process: Process, lost_ns: int) -> Finding:
    everyone = [process, *process.descendants()]
    workers = [worker for worker in everyone if worker.rows(model.COMPILE_TASKS)]
    tasks = sum(len(worker.rows(model.COMPILE_TASKS)) for worker in workers)
    running_ns = sum(intervals.length(worker.rows(model.COMPILE_TASKS)) for worker in workers)
    queued_ns = _queued_ns(process, workers)
    runs: Counter[str] = Counter()
    spent: Counter[str] = Counter()
    for start, end, number in (row for member in everyone for row in member.rows(model.COMPILERS)):
        name = job.stacks.functions[number].name.removeprefix("run ")
        runs[name] += 1
        spent[name] += end - start

    title = f"Compiling takes {percent(lost_ns / process.life_ns)} of the time of {job.name_of(process)}"
    evidence = [f"it compiled, or waited for compile jobs, for {duration(lost_ns)}"]
    advice = "Keep TORCHINDUCTOR_CACHE_DIR between runs, so that only the first one compiles."
    parts = []
    # Submits are paired with starts by their order, so none of either may have been left out.
    lost = (it for member in everyone for it in member.left_out)
    if any(it.category == "cpu_instant_event" or it.name.startswith(("compile job", "run ")) for it in lost):
        tasks, spent = 0, Counter()
    if tasks:
        parts.append(
            f"a job is queued for {duration(queued_ns / tasks)} and runs for {duration(running_ns / tasks)}"
        )
        longest_ns = max(row[1] - row[0] for worker in workers for row in worker.rows(model.COMPILE_TASKS))
        evidence.append(
            f"{counted(len(workers), 'worker')} ran {counted(tasks, 'job')} for {duration(running_ns)} "
            f"in all, the longest for {duration(longest_ns)}"
        )
        early_ns = _queued_ns(process, workers, min(worker.start_ns for worker in workers))
        if early_ns > queued_ns / 2:
            evidence.append(
                f"{percent(early_ns / queued_ns)} of the queueing passed before the pool had started"
            )
        elif queued_ns > running_ns:
            advice = f"Raise TORCHINDUCTOR_COMPILE_THREADS if cores are free. {advice}"
    for name, ns in spent.most_common(3):
        parts.append(f"{name} runs for {duration(ns)} in all")
        evidence.append(f"{name} ran {counted(runs[name], 'time')}, for {duration(ns / runs[name])} each")
    title = "; ".join([title, *parts])
    if in_steps_ns := intervals.length(intervals.common(waits(process), process.during(model.STEPS))):
        evidence.append(f"{duration(in_steps_ns)} of the compiling came after the first step")
        if in_steps_ns > lost_ns / 2:
            advice = "It compiles again as it runs. TORCH_LOGS=recompiles says why; often a shape changes."
    cause = cause_in(process.profile(waits(process)).where(lambda stack: stack.own))
    if cause:
        evidence.append(
            f"{percent(cause.time.wall_ns / lost_ns)} of the compiling was called from {cause.function}"
        )
    return Finding("compile", title, lost_ns, evidence, advice, [process], cause.function if cause else None)


def _queued_ns(process: Process, workers: list[Process], until_ns: int = 2**80) -> int:
    """Pairs submits with starts, in order. A start whose submit came before the capture is skipped."""
    submits = (row[0] for row in process.rows(model.COMPILE_SUBMITS))
    submit, total = next(submits, None), 0
    for start, _ in heapq.merge(*(worker.rows(model.COMPILE_TASKS) for worker in workers)):
        if submit is not None and submit <= start:
            total += max(min(start, until_ns) - submit, 0)
            submit = next(submits, None)
    return total
