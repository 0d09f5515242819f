"""Waits that nothing in the trace was going to end.

A trace does not show whether a wait has a timeout. So a hang is claimed only where nothing else could well
have ended it, and the title says that it looks like one.
"""

from collections.abc import Iterator

from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._report import frames
from forksafe_prof._report.findings import chains, waking
from forksafe_prof._report.findings.finding import Finding, duration, listed
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Process
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.following import RUNNING, Charge, CriticalPath, split, total_ns
from forksafe_prof._report.path.moments import Moment, State

_LEAST_NS = SECOND_NS
_LEAST_SHARE = 0.25
_MOST_RUNNING = 0.0005  # a thread that uses more wakes now and then, as a service's does
_MOSTLY = 0.8
_MOST_PLACES = 6
_MOST_JUDGED = 20
_TASK_FILES = ("asyncio/locks.py", "asyncio/queues.py")
_NEED_A_TASK = ("Lock.acquire", "Queue.join", "Queue.put")
_ADVICE = "`fsprof stacks` shows where every thread of a hung job stands."

_Still = dict[State, list[Moment]]  # the threads that stood still for long, and when


def find(path: CriticalPath) -> Iterator[Finding]:
    least_ns = max(_LEAST_NS, _LEAST_SHARE * path.job.duration_ns)
    still: _Still = {}
    for moment in path.moments:
        for state in moment.all_states():
            is_long = min(state.shown_ns, state.length_ns - state.blurred_ns) >= least_ns
            if is_long and state.running < _MOST_RUNNING and state.member.thread.states:
                still.setdefault(state, []).append(moment)
    among_threads = _locks(path, still) or _peers(path, still) or _nobody_works(path, still)
    if finding := among_threads or _tasks(path, least_ns):
        yield finding


def _last_waiter(path: CriticalPath, charge: Charge) -> State | None:
    """The wait in which the path ends, or from which it leads to a heartbeat for lack of anyone better."""
    if charge.chain and waking.is_heartbeat(path, charge.end):
        waiter = charge.chain[-1].waiter
        return waiter if waiter.activity in (Activity.IDLE, Activity.WORKERS) else None
    return charge.end if charge.is_idle else None


def _middle(still: _Still, state: State) -> Moment:
    return still[state][len(still[state]) // 2]


def _locks(path: CriticalPath, still: _Still) -> Finding | None:
    """A lock whose holder works or sleeps is only contended. One on a file may be another job's."""
    ends = split(path.charges, lambda charge: charge.end if charge.end in still and charge.is_idle else None)
    waiters = [state for state in still if state.activity is Activity.LOCK and state.subject]

    def is_stuck(waiter: State) -> bool:
        moment = _middle(still, waiter)
        if holder := path.locks.holder(moment, waiter):
            return holder.state in still and (holder.state in ends or holder.state.activity is Activity.LOCK)
        if waiter.is_last and any(_may_hold_each_others(waiter, other) for other in waiters):
            return True
        if waiter.keeps_waking and waking.timers_at(path, moment):
            return False
        if waiter not in ends or not (waiter.waits_privately or _sees_all(path, waiter.member.process)):
            return False
        supervisors = {link.waiter for charge in ends[waiter] for link in charge.chain}
        return not any(
            state.activity not in (Activity.IDLE, Activity.WORKERS, Activity.LOCK)
            and state.member.group not in path.suppliers.background
            and state not in supervisors
            for state in moment.all_states()
            if state.member.process is waiter.member.process or not waiter.waits_privately
        )

    waiters.sort(key=lambda state: (state not in ends, -state.length_ns))
    if not (stuck := sorted(filter(is_stuck, waiters[:_MOST_JUDGED]), key=lambda state: -state.length_ns)):
        return None
    first = stuck[0]
    why = f"{first.function} waits for a lock that is not released"
    if any(_may_hold_each_others(first, other) for other in stuck):
        functions = listed(list(dict.fromkeys(str(state.function) for state in stuck)))
        why = f"threads wait for each other's locks, in {functions}"
    advice = "Take locks in one order everywhere, never twice, and release them by `with`."
    if first.member.process.parent and len(first.member.process.threads) == 1:
        advice += " A lock that another thread held at a fork stays locked in the child."
    return _finding(path, why, stuck, still[first], advice)


def _may_hold_each_others(one: State, other: State) -> bool:
    """Waiters at one line may differ in their subjects and still want the same lock."""
    is_near = one.member.process is other.member.process or not one.waits_privately
    return is_near and other.is_last and one.subject != other.subject and one.lines is not other.lines


def _peers(path: CriticalPath, still: _Still) -> Finding | None:
    waiting = [state for state in still if state.activity is Activity.PEERS and state.is_last]
    if not waiting:
        return None
    moments = still[waiting[0]]
    peers = moments[-1].states[waiting[0].member.group]
    absent = [state for state in peers if state.activity is not Activity.PEERS]
    if any(state not in still or state.activity is Activity.PROGRAM for state in absent):
        return None  # it is late, and getting on with its work
    # If none is absent, the one that they wait for may be one that was not traced, or no peer at all.
    if not absent and not (len(peers) > 1 and all(state.member.process.rank is not None for state in peers)):
        return None
    names = listed([_who(path, state) for state in waiting], 3)
    why = f"{names} {'waits' if len(waiting) == 1 else 'wait'} in a collective"
    if absent:
        why += f" that {_who(path, absent[0])} has not joined: it stands in {absent[0].function}"
    advice = "Every rank must make the same collective calls, in the same order."
    return _finding(path, why, absent + waiting, moments, advice)


def _nobody_works(path: CriticalPath, still: _Still) -> Finding | None:
    ends = split(path.charges, lambda charge: end if (end := _last_waiter(path, charge)) in still else None)
    for end, charges in list(ends.items())[:_MOST_JUDGED]:
        if total_ns(charges) >= _MOSTLY * end.shown_ns and (stuck := _left_waiting(path, still, end)):
            shown = dict.fromkeys(f"{s.function} {_doing(s, still[end][0])}" for s in (stuck[0], end))
            why = f"{', '.join(shown)}, and no thread has work"
            beats = (s for s in _middle(still, end).all_states() if waking.is_heartbeat(path, s))
            if names := list(dict.fromkeys(state.function.name for state in beats)):
                why += f" but to sleep in {listed(names, 2)}"
            advice = (
                "Look for a worker that died, a last item that is never sent, or a join() before a queue "
                "is emptied."
            )
            return _finding(path, why, stuck, still[end], advice)
    return None


def _left_waiting(path: CriticalPath, still: _Still, end: State) -> list[State]:
    """The threads that wait for one another's queues and ends, the likeliest cause first."""
    moment = _middle(still, end)
    meanwhile = list(moment.all_states())
    # A wait for an event is a way to sleep if it has a timeout, and a lone one as a rule.
    idle = [s for s in meanwhile if s is not end and s.stack.own and s.activity is Activity.IDLE]
    sites = {state.site: state for state in idle}
    timed = {site for site, state in sites.items() if waking.has_a_timeout(path, state)}
    others = [state for state in idle if state.site not in timed]
    needs_others = end.stack.marks & (frames.TRANSFER | frames.POOL_WAIT | frames.WAIT_FOR_BATCH)
    if end.activity is Activity.LOCK or not (needs_others or (others and end.activity is Activity.WORKERS)):
        return []
    on_queues = [state for state in others if not waking.waits_for_an_event(state)]
    if any(state not in still for state in on_queues) or not _sees_all(path, end.member.process):
        return []
    stuck = [*on_queues, end, *(state for state in others if state in still)]
    if waking.may_be_woken(path, moment, end, stuck):
        return []
    senders = [state for state in meanwhile if state.stack.marks & frames.SEND and state.wait == "pipe"]
    return list(dict.fromkeys([*stuck, *senders]))


def _tasks(path: CriticalPath, least_ns: float) -> Finding | None:
    """An event loop's time goes to a wait for another task only if no task waits for anything else."""
    waiting = (c for c in path.charges if c.is_idle and c.end.stack.marks & frames.AWAIT and c.end.stack.own)
    among_tasks = [c for c in waiting if any(map(c.end.stack.function.is_in, _TASK_FILES))]
    start_ns, end_ns = max(path.intervals_of(among_tasks), key=lambda run: run[1] - run[0], default=(0, 0))
    moments = path.moments_in([(start_ns, end_ns)])
    states = list(split(among_tasks, lambda charge: charge.end if charge.moment in moments else None))
    if end_ns - start_ns < least_ns:
        return None
    if any(state.woke_ns > max(state.start_ns, (start_ns + end_ns) / 2) for state in states):
        return None
    # A callback can set an event, fill a queue or release a semaphore. These waits need a task.
    stuck = list({s.lines: s for s in states if any(map(_needs_a_task, s.stack.functions()))}.values())
    if not stuck or end_ns < stuck[0].member.process.end_ns - (end_ns - start_ns) // 20:
        return None
    if (process := stuck[0].member.process).end_ns < process.recorded[1] and not any(
        s.is_last for s in states
    ):
        return None
    if any(state.blurred_ns == state.length_ns for state in stuck) and not any(s.is_last for s in stuck):
        return None
    # The task that is needed may await a callback, unless it too waits at a lock.
    at_locks = sum(state.stack.function.name == "Lock.acquire" for state in stuck)
    if at_locks < 2 and not waking.was_cut_short(stuck[0].member.process):
        return None
    functions = listed(list(dict.fromkeys(str(state.function) for state in stuck)))
    why = f"every task waits for another, at a lock or a queue, as in {functions}"
    advice = "Look for locks that are taken in two orders, a task that died, or a missing task_done()."
    return _finding(path, why, stuck, list(moments), advice)


def _needs_a_task(function: Function) -> bool:
    return function.name in _NEED_A_TASK and any(map(function.is_in, _TASK_FILES))


def _sees_all(path: CriticalPath, waiter: Process) -> bool:
    """A filter or a failure may have left out the process that it waits for."""
    processes = (process for process in path.job.processes if process.is_python and not process.threads)
    if any(process.facts.get("outcome") not in ("traced", "exited") for process in processes):
        return False
    waiter = waiter.whole or waiter
    if waiter.parent or any(not child.is_helper for child in waiter.children):
        return True
    return not any(
        "multiprocess" in function.file or function.is_in("concurrent/futures/process.py")
        for thread in waiter.threads
        for stack in thread.profile().times
        for function in stack.functions()
    )


def _who(path: CriticalPath, state: State) -> str:
    return str(state.member).removesuffix(state.member.process.role) + path.job.name_of(state.member.process)


def _doing(state: State, moment: Moment) -> str:
    return chains.doing(Charge(moment, 0, (), state, state.wait if state.running < 0.5 else RUNNING))


def _finding(path: CriticalPath, why: str, stuck: list[State], moments: list[Moment], advice: str) -> Finding:
    """It names the first of `stuck`."""
    first, cost_ns = stuck[0], round(len(moments) * path.moment_ns)
    places: dict[str, list[str]] = {}
    for state in stuck:
        place = f"{_doing(state, moments[0])} in {state.line or state.function}"
        places.setdefault(place, []).append(_who(path, state))
    evidence = [
        f"{'each of ' * (len(names) > 1)}{listed(names, 3)} {place}"
        for place, names in list(places.items())[:_MOST_PLACES]
    ]
    process, ending = first.member.process, ""
    if process.end_ns - max(moment.time_ns for moment in moments) <= path.moment_ns + cost_ns // 20:
        ending = (
            f", up to the end of the {'stretch' if process.end_ns < process.recorded[1] else 'recording'}"
        )
    title = f"It looks hung for {duration(cost_ns)}{ending}: {why}"
    processes = list(dict.fromkeys(state.member.process for state in stuck))
    advice = f"{advice} {_ADVICE}"
    return Finding("hang", title, cost_ns, evidence, advice, processes, first.function, first.line)
