"""Steps that wait for their input."""

from collections.abc import Iterable, Iterator

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import frames, intervals, model, thinned
from forksafe_prof._report.findings.finding import (
    Finding,
    cause_in,
    counted,
    duration,
    mostly_waits,
    percent,
    rests_on,
)
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.path.following import CriticalPath, split, total_ns
from forksafe_prof._report.phases import over_time
from forksafe_prof._report.phases.data_waits import LEAST_SHARE, loop_time, waits, waits_by_loader
from forksafe_prof._report.phases.of_stacks import EVALUATION
from forksafe_prof._report.rows import Rows
from forksafe_prof._report.stacks import Profile, combined

_LEAST_NS = 50 * MS_NS
_LEAST_LOADER_SHARE = 0.1  # for any loader but the one that is waited for longest
_NOT_WORK = frames.RECEIVE | frames.SEND | frames.POOL_FEEDER | frames.IMPORT | frames.SPAWN


def find(path: CriticalPath) -> Iterator[Finding]:
    for family in model.by_family(path.job.processes):
        shares = {process: _waited_ns(process) for process in family if not process.is_loader}
        starved = [
            process
            for process, waited_ns in shares.items()
            if waited_ns >= _LEAST_NS and waited_ns >= LEAST_SHARE * intervals.length(loop_time(process))
        ]
        if not starved:
            continue
        process = max(starved, key=shares.__getitem__)
        by_loader = sorted(waits_by_loader(process).items(), key=lambda item: -intervals.length(item[1]))
        least_ns = _LEAST_LOADER_SHARE * intervals.length(loop_time(process))
        for index, (loader, waiting) in enumerate(by_loader):
            if not index or intervals.length(waiting) >= least_ns:
                finding = _explain(path, process, loader, waiting, has_peers=len(family) > 1)
                if others := len(starved) - 1:
                    peers = counted(others, "other process", "other processes")
                    finding.evidence.insert(1, f"{peers} of its kind waited too")
                yield finding


def _is_held_up_by_a_prefetcher(process: Process) -> bool:
    """True if the loop mostly waits for a prefetching thread's own work, not for the loader behind it."""
    if process.batch_waits or not process.rows(model.BATCH_WAITS):
        return False
    waiting = thinned.sharp(process, waits(process))
    return _within_ns(waiting, process.during(model.BATCH_WAITS)) < intervals.length(waiting) / 2


def _waited_ns(process: Process) -> int:
    return intervals.length(waits(process)) if process.step_ns or process.rows(model.BATCH_WAITS) else 0


def _explain(path: CriticalPath, process: Process, loader: str, waiting: Rows, has_peers: bool) -> Finding:
    job = path.job
    waited_ns, whole_ns = intervals.length(waiting), intervals.length(loop_time(process))
    steps = len(process.rows(model.STEPS))
    where = f" in {job.name_of(process)}" if has_peers else ""
    title = f"{percent(waited_ns / whole_ns)} of {'step' if steps else 'loop'} time{where} waits for data"
    evidence = [f"{job.name_of(process)} waited {duration(waited_ns)} of {duration(whole_ns)}"]
    if steps:
        evidence[0] += f" in {counted(steps, 'step')}"
    is_evaluation = _within_ns(waiting, over_time.during(job, process, EVALUATION)) > waited_ns / 2
    if steps and not is_evaluation:
        evidence[0] += f": {duration(waited_ns / steps)} a step"
    finding = Finding("input-starvation", title, waited_ns, evidence, "", [process])
    seen = thinned.sharp(process, waiting, _workers_of(process, loader))
    if process.blurred and not process.batch_waits:
        seen = waiting  # waits that samples found line up with the others' samples, however coarse
    _say_which(job, finding, loader, seen, is_evaluation)
    finding.evidence += rests_on(intervals.length(seen), waited_ns)
    own = process.profile(seen).marked(frames.PRODUCE_BATCH)
    makes_its_own = _within_ns(waiting, process.during(model.BATCHES)) > waited_ns / 2 and process.batch_waits
    workers = [] if makes_its_own else _workers_of(process, loader)
    if not seen:
        finding.advice = "The samples are too coarse to show what the waits were for. Capture for less time."
    elif workers and not _is_held_up_by_a_prefetcher(process):
        _blame_loaders(finding, process, seen, workers)
    elif own.times or makes_its_own:
        _blame(finding, own, intervals.length(seen), "it has no loader workers and spends")
        finding.advice = "Give the DataLoader num_workers, so that batches are made while the model runs."
    elif not _blame_producers(path, finding, process):
        finding.advice = (
            "This trace does not show what makes the data. Capture the whole job with `fsprof trace` or "
            "`fsprof run`, and no --role; or try more loader workers."
        )
    finding.advice += " Or evaluate less often, or on less data." * is_evaluation
    return finding


def _within_ns(waiting: Rows, windows: Iterable[Interval]) -> int:
    return intervals.length(intervals.common(waiting, windows))


def _say_which(job: Job, finding: Finding, loader: str, waiting: Rows, is_evaluation: bool) -> None:
    """Names the loader and the function that takes its batches, unless it is the only one and trains."""
    (process,) = finding.processes
    has_several = len({row[2] for row in process.batch_waits}) > 1
    if has_several:
        finding.title += f" from the DataLoader of {'the ' * loader[:1].isdigit()}{loader}"
    if is_evaluation:
        finding.title += ", in evaluation"
        training_ns = intervals.length(
            intervals.without(waits(process), over_time.during(job, process, EVALUATION))
        )
        finding.evidence.append(f"apart from evaluation, its steps waited {duration(training_ns)} for data")
    if has_several or is_evaluation:
        phases = over_time.stack_phases(process)
        takers = (
            process.profile(waiting)
            .marked(frames.WAIT_FOR_BATCH)
            .by(lambda stack: filter(None, [phases.entry_of(stack, EVALUATION) or stack.taker()]))
        )
        finding.title += next((f", in {taker}" for taker in takers), "")


def _workers_of(process: Process, loader: str) -> list[Process]:
    """With no name for the loader, they are all the process's."""
    workers = [p for p in process.descendants() if p.is_loader and p.life_ns]
    named = [worker for worker in workers if worker.loader_name == loader]
    return (named or [worker for worker in workers if not worker.loader_name]) if loader else workers


def _blame(finding: Finding, profile: Profile, whole_ns: int, who: str) -> None:
    if cause := cause_in(profile, whole_ns):
        finding.title += f"; {who} {cause}"
        finding.evidence.append(cause.detail)
        finding.function = cause.function
        name = cause.function.name
        if cause.time.waited_ns("core") > cause.time.wall_ns / 3:
            finding.advice = f"{name} already queues for a core, so more workers would not help. Speed it up."
        elif mostly_waits(cause.time):
            finding.advice = f"{name} mostly waits, so add workers, or cache what it waits for."
        else:
            finding.advice = f"Speed up {name} or do its work beforehand; add workers if cores are free."


def _shared_ns(waiting: Rows, loader: Process, doing: Iterable[Interval]) -> int:
    return intervals.length(intervals.common(doing, waiting.since(loader.start_ns)))


def _blame_loaders(finding: Finding, process: Process, waiting: Rows, loaders: list[Process]) -> None:
    """Only what they did while the trainer waited can be the cause."""
    alive_ns = making_ns = collecting_ns = 0
    profile = Profile()
    for loader in loaders:
        alive_ns += _shared_ns(waiting, loader, loader.alive())
        making_ns += _shared_ns(waiting, loader, loader.during(model.BATCHES))
        collecting_ns += _shared_ns(waiting, loader, loader.during(model.COLLECTIONS))
        profile.add(loader.profile(waiting))
    making = profile.marked(frames.PRODUCE_BATCH)
    making_ns = max(making_ns, making.total().wall_ns)  # a batch that began before the capture has no span
    loader_count = len({loader.role for loader in loaders})
    finding.processes = loaders
    finding.evidence.append(
        f"meanwhile its {counted(loader_count, 'loader worker')} made batches "
        f"{percent(making_ns / max(alive_ns, 1))} of the time"
    )
    if collecting_ns > 0.2 * alive_ns:
        finding.evidence.append(f"they collected garbage for {percent(collecting_ns / alive_ns)} of it")
    first_batches = (intervals.extent(loader.rows(model.BATCHES)) for loader in loaders)
    serving = intervals.union(sorted(filter(None, first_batches)))
    between_ns = intervals.length(intervals.without(waiting, serving))
    started = sum(loader.count for loader in loaders)
    if started > loader_count and between_ns > intervals.length(waiting) / 2:
        finding.title += "; loader workers are started anew for each epoch"
        finding.evidence.append(
            f"{duration(between_ns)} of the wait passed while {started:,} workers started or ended"
        )
        if cause := cause_in(profile.unmarked(frames.PRODUCE_BATCH | frames.RECEIVE).where(lambda s: s.own)):
            finding.evidence.append(cause.detail)
            finding.function = cause.function
        finding.advice = "Give the DataLoader persistent_workers=True."
    elif making_ns * 2 * loader_count >= alive_ns:  # at least one of them works for half of the wait
        finding.advice = "Add workers if cores are free. With --python sample, this names the slow function."
        _blame(finding, making, making_ns, "loader workers spend")
    else:
        finding.title += "; loader workers are mostly idle, so the time goes in handing batches over"
        if cause := cause_in(process.profile(waiting).marked(frames.WAIT_FOR_BATCH | frames.RECEIVE)):
            finding.evidence.append(cause.detail)
        finding.advice = (
            "Use larger batches made of a few big tensors, and check that the machine has free cores."
        )


def _blame_producers(path: CriticalPath, finding: Finding, process: Process) -> bool:
    """With a plain queue, the producer is where the critical path ends meanwhile."""
    during = path.moments_in(waits(process))
    meanwhile = [charge for charge in path.charges if charge.moment in during]
    working = (
        c for c in meanwhile if c.end.stack.own and not c.is_idle and not c.end.stack.marks & _NOT_WORK
    )
    for group, charges in split(working, lambda charge: charge.end.member.group).items():
        if any(member.thread is process.main for member in group.members):
            continue
        if total_ns(charges) < total_ns(meanwhile) / 3:
            break
        profile = combined(member.thread.profile(waits(process)) for member in group.members)
        profile = profile.unmarked(_NOT_WORK | frames.POOL_WAIT).where(lambda stack: stack.own)
        finding.processes = group.processes
        who = "its other threads spend" if group.processes == [process] else f"{group.name} spends"
        _blame(finding, profile, 0, f"meanwhile {who}")
        return True
    return False
