"""Time lost to the garbage collector."""

from collections.abc import Iterator

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import frames, intervals, model, thinned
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
from forksafe_prof._report.stacks import Profile, Time, combined

_LEAST_SHARE = 0.15
_LEAST_NS = 100 * MS_NS
_LEAST_COUNT = 5


def find(job: Job) -> Iterator[Finding]:
    # A loader's pauses matter only if the trainer waits for it, which is input starvation.
    wanted = (p for p in job.processes if not p.is_helper and not p.is_loader)
    for family in model.by_family(p for p in wanted if p.rows(model.COLLECTIONS) or _left_out(p).visits):
        short = {process: _left_out(process) for process in family}
        lost = {process: intervals.length(pauses(process)) + short[process].wall_ns for process in family}
        whole = {process: process.step_ns or process.alive_ns for process in family}
        troubled = [p for p in family if lost[p] >= _LEAST_SHARE * whole[p] > 0]
        cost_ns = intervals.length(intervals.union(*map(pauses, troubled)))
        cost_ns += max((short[process].wall_ns for process in troubled), default=0)
        count = sum(short[p].visits + sum(1 for _ in pauses(p)) for p in troubled)
        if cost_ns >= _LEAST_NS and count >= _LEAST_COUNT:
            lost_ns, whole_ns = sum(map(lost.__getitem__, troubled)), sum(map(whole.__getitem__, troubled))
            alive = sorted(stretch for process in troubled for stretch in process.alive())
            cost_ns = lost_ns * intervals.length(intervals.union(alive)) // max(intervals.length(alive), 1)
            yield _explain(troubled, lost_ns, whole_ns, cost_ns)


def pauses(process: Process) -> Iterator[Interval]:
    """Leaves out those in imports and compiles, which always collect a lot whatever the user does."""
    found = intervals.without(
        process.during(model.COLLECTIONS), process.marked(frames.IMPORT | frames.COMPILE)
    )
    return intervals.common(found, process.during(model.STEPS)) if process.step_ns else found


def _left_out(process: Process) -> Time:
    """The short collections that were thinned out. As many of them count as of those that were kept."""
    lost = [it for it in process.left_out if it.category == "gc"]
    kept_ns = intervals.length(process.during(model.COLLECTIONS)) if lost else 0
    share = intervals.length(pauses(process)) / kept_ns if kept_ns else 1
    events, total_ns = sum(it.events for it in lost), sum(it.total_ns for it in lost)
    return Time(round(share * total_ns), visits=round(share * events))


def _collecting(process: Process) -> Profile:
    """The stacks of the thread that ran each collection. The others only stood still."""
    known = {thread.key: Rows(process.store) for thread in process.threads}
    unknown = Rows(process.store)
    seen = thinned.sharp(process, pauses(process))
    for start, end, row in intervals.pieces(process.rows(model.COLLECTIONS), seen):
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
    short = [_left_out(process) for process in processes]
    kept_ns, more = lost_ns - sum(it.wall_ns for it in short), sum(it.visits for it in short)
    time = "step time" if processes[0].step_ns else "time"
    name = model.name_of_family(processes)
    title = f"Garbage collection takes {percent(lost_ns / whole_ns)} of the {time} of {name}"
    evidence = [
        f"{counted(count + more, 'collection')} took {duration(lost_ns)}"
        + f", the longest {duration(longest_ns)}" * bool(count)
    ]
    if kept_ns:
        part = f"the {duration(kept_ns)} that the trace has one by one" if more else "that"
        evidence.append(
            f"full collections took {percent(full_ns / kept_ns)} of {part}; "
            f"{counted(freed, 'object')} were freed{' in that time' * bool(more)}"
        )
    advice = (
        "Little is freed, so it scans live objects again and again. "
        "Call gc.freeze() once long-lived data is loaded, or raise gc.set_threshold()."
        if freed < kept_ns / 5000  # freeing an object takes well under a microsecond
        else "Make fewer reference cycles, or raise gc.set_threshold()."
    )
    finding = Finding("garbage-collection", title, cost_ns, evidence, advice, processes)
    profile = combined(map(_collecting, processes))
    if cause := cause_in(profile.where(lambda stack: stack.own and not stack.waits)):
        finding.title += f"; {percent(cause.share)} of it is set off in {cause.function}"
        finding.function = cause.function
    return finding
