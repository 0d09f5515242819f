"""Time lost in passing data between processes: tasks, arguments and results, or a manager's calls."""

from collections.abc import Iterator

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import frames
from forksafe_prof._report.findings import chains
from forksafe_prof._report.findings.finding import Finding, duration, percent, task_of
from forksafe_prof._report.model import Process
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.following import Charge, CriticalPath, split, total_ns
from forksafe_prof._report.path.groups import Group, parent_of
from forksafe_prof._report.path.moments import State
from forksafe_prof._report.stacks import Profile, Stack, combined

KIND = "pool-overhead"
_LEAST_SHARE = 0.35
_LEAST_MANAGER_SHARE = 0.25
_LEAST_NS = 200 * MS_NS
_ONE_WAY = 0.8  # of the passing, for it to be the arguments' or the results'


def find(path: CriticalPath) -> Iterator[Finding]:
    yield from _manager(path)
    found: dict[Process, Finding] = {}
    for group in path.groups:
        worker = group.processes[0]
        parent = parent_of(worker)
        if (
            group.are_processes
            and parent
            and parent.has_cpu_clock
            and not (worker.is_helper or worker.is_loader)
        ):
            finding = _tasks(path, parent, group)
            if finding and (parent not in found or finding.cost_ns > found[parent].cost_ns):
                found[parent] = finding
    yield from found.values()


def _manager(path: CriticalPath) -> Iterator[Finding]:
    calls = [
        charge
        for charge in path.charges
        if charge.end.stack.marks & frames.MANAGER_CALL and charge.end.activity is not Activity.IDLE
    ]
    if chains.is_costly(path, cost_ns := total_ns(calls), _LEAST_MANAGER_SHARE):
        function, _ = chains.main_function(calls)
        title = (
            f"{chains.share_of_time(path, cost_ns)} goes to round trips to a manager, most from {function}"
        )
        advice = (
            "Each use of a proxy is a message to the manager's process and back. Work on a local copy and "
            "merge once, or use shared memory."
        )
        yield chains.finding_of(KIND, title, cost_ns, calls, advice)


def _cpu_ns(profile: Profile, marks: int) -> int:
    return profile.marked(marks).total().cpu_ns


def _tasks(path: CriticalPath, parent: Process, group: Group) -> Finding | None:
    start_ns, end_ns = group.life
    whole_ns = end_ns - start_ns
    if whole_ns < _LEAST_NS:
        return None
    workers = combined(t.profile() for p in group.processes for t in p.threads).unmarked(frames.MANAGER_CALL)
    if not any(stack.own or stack.marks & frames.POOL_WORKER for stack in workers.times):
        return None
    work = combined(member.thread.profile() for member in group.members)
    work = work.where(lambda stack: stack.marks & frames.MANAGER_CALL or not stack.marks & frames.TRANSFER)
    done = work.unmarked(frames.SPAWN).total()
    idle = 1 - done.wall_ns / (group.size * whole_ns)
    if idle < _LEAST_SHARE:
        return None
    feeding = combined(t.profile([(start_ns, end_ns)]) for t in parent.threads).unmarked(frames.MANAGER_CALL)
    # If the pool's input is a generator, that runs on a thread that feeds the pool.
    feeding = feeding.where(lambda stack: stack.marks & frames.TRANSFER or not _is_called_back(stack))
    in_parent_ns = _cpu_ns(feeding, frames.POOL_FEEDER | frames.TRANSFER)
    in_workers_ns = _cpu_ns(workers, frames.TRANSFER)
    overhead_ns = in_parent_ns + in_workers_ns
    # A busy machine stretches wall times and not CPU times, so the two compare only without the queueing.
    waits = [charge for charge in path.charges if start_ns <= charge.moment.time_ns < end_ns]
    idle_ns = idle * (whole_ns - total_ns(charge for charge in waits if charge.doing == "core"))
    if overhead_ns < max(_LEAST_NS, done.cpu_ns / 2, done.unqueued_ns / 4, idle_ns / 4):
        return None
    if not chains.is_costly(path, cost_ns := round(idle * whole_ns), 0.1):
        return None

    arguments_ns = _cpu_ns(feeding, frames.SEND) + _cpu_ns(workers, frames.RECEIVE)
    results_ns = _cpu_ns(feeding, frames.RECEIVE) + _cpu_ns(workers, frames.SEND)
    # A pool may be given several kinds of task in turn. The one that counts is the one waited for longest.
    by_sender = split(waits, lambda charge: next((s.line for s in _own(charge, parent)), None))
    place, charges = next(iter(by_sender.items()), (None, []))
    sender = next(_own(charges[0], parent)).function if charges else None
    during = list(path.intervals_of(charges)) if charges else None
    tasks = combined(member.thread.profile(during) for member in group.members)
    task = task_of(tasks.unmarked(frames.TRANSFER))
    if not task and any(process.blurred for process in group.processes):
        task = task_of(work)  # coarse samples can miss all of tiny tasks, and the totals do not
    of_task = f" of {task}" if task else ""
    if arguments_ns > _ONE_WAY * (arguments_ns + results_ns):
        what = f"the time goes to passing the large arguments{of_task}"
        advice = "Send them once, by the pool's initializer or a fork, or send a file name or shared memory."
    elif results_ns > _ONE_WAY * (arguments_ns + results_ns):
        what = f"the time goes to passing back the large results{of_task}"
        advice = "Reduce them in the worker, or return a file name or shared memory."
    else:
        what = f"the time goes to passing the many tasks{of_task} and their results"
        advice = (
            "Give map() a larger chunksize, and send less: a file name or shared memory, not the contents."
        )
    evidence = [
        f"tasks used {duration(done.cpu_ns)} of CPU; passing them used {duration(in_parent_ns)} in "
        f"{path.job.name_of(parent)} and {duration(in_workers_ns)} in the workers",
        f"sending them out used {duration(arguments_ns)} of that, and sending back {duration(results_ns)}",
    ]
    title = f"Workers ({group.name}) run tasks only {percent(1 - idle)} of their time; {what}"
    title += f", for {sender}" if sender else ""
    return Finding(KIND, title, cost_ns, evidence, advice, group.processes, task or sender, place)


def _own(charge: Charge, process: Process) -> Iterator[State]:
    """The states on its chain in which that process is in the user's code."""
    return (state for state in charge.states() if state.member.process is process and state.stack.own)


def _is_called_back(stack: Stack) -> bool:
    """True in the user's code that a pool's own thread has called."""
    while stack.parent and not stack.function.is_own_code():
        stack = stack.parent
    return bool(stack.parent and stack.marks & frames.POOL_FEEDER)
