"""Time lost to the garbage collector."""

from collections.abc import Iterator

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.findings.finding import (
    Finding,
    cause_in,
    counted,
    duration,
    mostly_waits,
    percent,
)
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.rows import Rows
from forksafe_prof._report.stacks import Profile, combined

_LEAST_SHARE = 0.15
_LEAST_NS = 100 * MS_NS
_LEAST_COUNT = 5


def find(job: Job) -> Iterator[Finding]:
    # A loader's pauses matter only if the trainer waits for it, which is input starvation.
    wanted = (p for p in job.processes if p.rows(model.COLLECTIONS) and not p.is_helper and not p.is_loader)
    for family in model.by_family(wanted):
        lost = {process: intervals.length(pauses(process)) for process in family}
        whole = {process: process.step_ns or process.life_ns for process in family}
        troubled = [p for p in family if lost[p] >= _LEAST_SHARE * whole[p] and lost[p]]
        cost_ns = intervals.length(intervals.union(*map(pauses, troubled)))
        if cost_ns >= _LEAST_NS and sum(1 for p in troubled for _ in pauses(p)) >= _LEAST_COUNT:
            lost_ns, whole_ns = sum(map(lost.__getitem__, troubled)), sum(map(whole.__getitem__, troubled))
            alive = intervals.union(sorted((process.start_ns, process.end_ns) for process in troubled))
            cost_ns = lost_ns * intervals.length(alive) // sum(process.life_ns for process in troubled)
            yield _explain(troubled, lost_ns, whole_ns, cost_ns)


def pauses(process: Process) -> Iterator[Interval]:
    """Leaves out those in imports and compiles, which always collect a lot whatever the user does."""
    found = intervals.without(
        process.during(model.COLLECTIONS), process.marked(frames.IMPORT | frames.COMPILE)
    )
    return intervals.common(found, process.during(model.STEPS)) if process.step_ns else found


def _collecting(process: Process) -> Profile:
    """The stacks of the thread that ran each collection. The others only stood still."""
    known = {thread.key: Rows(process.store) for thread in process.threads}
    unknown = Rows(process.store)
    for start, end, row in intervals.pieces(process.rows(model.COLLECTIONS), pauses(process)):
        known.get(process.key_of(row[4]), unknown).add((start, end))
    profile = combined(thread.profile(known[thread.key]) for thread in process.threads)
    # A collection names its thread by id, and the trace has no row with that id unless the thread has spans.
    # Such a collection goes to the unidentified threads that used CPU during it.
    for thread in process.threads:
        if unknown and not known[thread.key] and (thread.key != model.MAIN_THREAD or len(known) == 1):
            meanwhile = thread.profile(unknown)
            if not mostly_waits(meanwhile.total()):
                profile.add(meanwhile)
    return profile


def _explain(processes: list[Process], lost_ns: int, whole_ns: int, cost_ns: int) -> Finding:
    count = freed = full_ns = longest_ns = 0
    for process in processes:
        for start, end, row in intervals.pieces(process.rows(model.COLLECTIONS), pauses(process)):
            count, freed, longest_ns = count + 1, freed + row[3], max(longest_ns, end - start)
            full_ns += (end - start) * (row[2] >= 2)
    time = "step time" if processes[0].step_ns else "time"
    name = model.name_of_family(processes)
    title = f"Garbage collection takes {percent(lost_ns / whole_ns)} of the {time} of {name}"
    evidence = [
        f"{counted(count, 'collection')} took {duration(lost_ns)}, the longest {duration(longest_ns)}",
        f"full collections took {percent(full_ns / lost_ns)} of that; {counted(freed, 'object')} were freed",
    ]
    advice = (
        "Little is freed, so it scans live objects again and again. "
        "Call gc.freeze() once long-lived data is loaded, or raise gc.set_threshold()."
        if freed < lost_ns / 5000  # freeing an object takes well under a microsecond
        else "Make fewer reference cycles, or raise gc.set_threshold()."
    )
    finding = Finding("garbage-collection", title, cost_ns, evidence, advice, processes)
    profile = combined(map(_collecting, processes))
    if cause := cause_in(profile.where(lambda stack: stack.own and not stack.waits)):
        finding.title += f"; {percent(cause.share)} of it is set off in {cause.function}"
        finding.function = cause.function
    return finding
