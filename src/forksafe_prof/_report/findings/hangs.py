"""Waits that nothing in the trace was going to end.

A trace does not show whether a wait has a timeout. So a hang is claimed only where nothing else could well
have ended it, and the title says that it looks like one.
"""

from collections.abc import Iterator

from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._report import frames
from forksafe_prof._report.findings import chains
from forksafe_prof._report.findings.finding import Finding, duration, listed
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
_ADVICE = "`fsprof stacks` shows where every thread of a hung job stands."

_Still = dict[State, list[Moment]]  # the threads that stood still for long, and when


def find(path: CriticalPath) -> Iterator[Finding]:
    least_ns = max(_LEAST_NS, _LEAST_SHARE * path.job.duration_ns)
    still: _Still = {}
    for moment in path.moments:
        for state in moment.all_states():
            if state.length_ns >= least_ns and state.running < _MOST_RUNNING and state.member.thread.states:
                still.setdefault(state, []).append(moment)
    if not still:
        return
    # Those in which the critical path ends.
    ends = split(path.charges, lambda charge: charge.end if charge.end in still and charge.is_idle else None)
    if finding := _locks(path, still, ends) or _peers(path, still) or _nobody_works(path, still, ends):
        yield finding


def _middle(still: _Still, state: State) -> Moment:
    return still[state][len(still[state]) // 2]


def _locks(path: CriticalPath, still: _Still, ends: dict[State, list[Charge]]) -> Finding | None:
    """A lock whose holder works or sleeps is only contended. One on a file may be another job's."""
    waiters = [state for state in still if state.activity is Activity.LOCK and state.subject]

    def is_stuck(waiter: State) -> bool:
        moment = _middle(still, waiter)
        if holder := path.locks.holder(moment, waiter):
            return holder.state in still and (holder.state in ends or holder.state.activity is Activity.LOCK)
        if waiter.is_last and any(_may_hold_each_others(waiter, other) for other in waiters):
            return True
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


def _nobody_works(path: CriticalPath, still: _Still, ends: dict[State, list[Charge]]) -> Finding | None:
    for end, charges in list(ends.items())[:_MOST_JUDGED]:
        if total_ns(charges) >= _MOSTLY * end.length_ns and (stuck := _left_waiting(path, still, end)):
            shown = dict.fromkeys(f"{s.function} {_doing(s, still[end][0])}" for s in (stuck[0], end))
            why = f"{', '.join(shown)}, and no thread has work"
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
    others = [s for s in meanwhile if s is not end and s.stack.own and s.activity is Activity.IDLE]
    needs_others = end.stack.marks & (frames.TRANSFER | frames.POOL_WAIT | frames.WAIT_FOR_BATCH)
    # A lone wait for an event is a way to sleep.
    if end.activity is Activity.LOCK or not (needs_others or (others and end.activity is Activity.WORKERS)):
        return []
    if _may_be_woken(path, moment, end) or not _sees_all(path, end.member.process):
        return []
    on_queues = [state for state in others if not _waits_for_an_event(state)]
    if any(state not in still for state in on_queues):
        return []
    senders = [state for state in meanwhile if state.stack.marks & frames.SEND and state.wait == "pipe"]
    return list(dict.fromkeys([*on_queues, end, *(state for state in others if state in still), *senders]))


def _waits_for_an_event(state: State) -> bool:
    """Or for a timer: a watchdog's, or that of a loop which polls."""
    others = frames.TRANSFER | frames.POOL_WAIT | frames.POOL_FEEDER
    return state.wait == "lock" and bool(state.stack.marks & frames.SIGNAL) and not state.stack.marks & others


def _may_be_woken(path: CriticalPath, moment: Moment, waiter: State) -> bool:
    """By a request, another program or a timer."""
    states = [state for state in moment.all_states() if not state.member.process.is_helper]
    if any(state.wait == "socket" for state in states):
        return True
    if any(not p.is_python and p.start_ns <= moment.time_ns < p.end_ns for p in path.job.processes):
        return True
    if any(s.wait == "pipe" and s.stack.own and not s.stack.marks & ~frames.SPAWN for s in states):
        return True
    # A timer is no excuse for a wait that was seen to begin, and that the process never got past.
    was_there_before = waiter.start_ns - waiter.member.process.start_ns < waiter.length_ns / 500
    return any(map(_waits_for_an_event, states)) and (was_there_before or not waiter.is_last)


def _sees_all(path: CriticalPath, waiter: Process) -> bool:
    """A filter or a failure may have left out the process that it waits for."""
    processes = (process for process in path.job.processes if process.is_python and not process.threads)
    if any(process.facts.get("outcome") not in ("traced", "exited") for process in processes):
        return False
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
    ending = ", up to the end of the recording" if first.is_last else ""
    title = f"It looks hung for {duration(cost_ns)}{ending}: {why}"
    processes = list(dict.fromkeys(state.member.process for state in stuck))
    advice = f"{advice} {_ADVICE}"
    return Finding("hang", title, cost_ns, evidence, advice, processes, first.function, first.line)
