"""Waits that nothing was going to end."""

from collections import Counter
from collections.abc import Container, Iterator

from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.findings import chains
from forksafe_prof._report.findings.finding import Finding, duration, listed
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.following import Charge, CriticalPath
from forksafe_prof._report.path.moments import Moment, State

_LEAST_NS = SECOND_NS
_LEAST_SHARE = 0.25
_MOST_RUNNING = 0.0005  # a thread that uses more wakes now and then, as a service's does
_MOSTLY = 0.8
_ADVICE = "`fsprof stacks` shows where every thread of a hung job stands."


def find(path: CriticalPath) -> Iterator[Finding]:
    least_ns = max(_LEAST_NS, _LEAST_SHARE * path.job.duration_ns)
    still: dict[State, list[Moment]] = {}
    for moment in path.moments:
        for state in moment.all_states():
            if (
                state.member.thread.states
                and _length_ns(state) >= least_ns
                and (state.running < _MOST_RUNNING or state.activity is Activity.PEERS)
            ):
                still.setdefault(state, []).append(moment)
    if still and (finding := _locks(path, still) or _peers(path, still) or _nobody_works(path, still)):
        yield finding


def _length_ns(state: State) -> int:
    return state.end_ns - state.start_ns


def _never_ends(state: State) -> bool:
    return state.end_ns >= state.member.end_ns - _length_ns(state) // 20


def _who(path: CriticalPath, state: State) -> str:
    return str(state.member).removesuffix(state.member.process.role) + path.job.name_of(state.member.process)


def _doing(state: State, moment: Moment) -> str:
    return chains.doing(Charge(moment, 0, (), state, state.wait if state.running < 0.5 else "running"))


def _finding(path: CriticalPath, why: str, stuck: list[State], moments: list[Moment], advice: str) -> Finding:
    """It names the first of `stuck`."""
    first, cost_ns = stuck[0], round(len(moments) * path.moment_ns)
    places: dict[str, list[str]] = {}
    for state in stuck:
        place = f"{_doing(state, moments[0])} in {state.line or state.function}"
        places.setdefault(place, []).append(_who(path, state))
    evidence = [f"{listed(names, 3)}: {place}" for place, names in list(places.items())[:6]]
    ending = "until the recording ends" if _never_ends(first) else "until something ends the wait"
    title = f"A hang of {duration(cost_ns)}, {ending}: {why}"
    processes = list(dict.fromkeys(state.member.process for state in stuck))
    return Finding(
        "hang", title, cost_ns, evidence, f"{advice} {_ADVICE}", processes, first.function, first.line
    )


def _locks(path: CriticalPath, still: dict[State, list[Moment]]) -> Finding | None:
    """A lock whose holder works or sleeps is only contended."""

    def is_stuck(state: State) -> bool:
        moment = still[state][len(still[state]) // 2]
        holder = path.locks.holder(moment, state)
        if holder:
            is_stuck_too = holder.state in still and holder.state.activity is Activity.LOCK
            return is_stuck_too or _leads_nowhere(path, moment)
        return _never_ends(state) or _leads_nowhere(path, moment)

    stuck = [state for state in still if state.activity is Activity.LOCK and is_stuck(state)]
    if not stuck:
        return None
    stuck.sort(key=lambda state: -_length_ns(state))
    first = stuck[0]
    if len({state.subject for state in stuck}) > 1:
        functions = listed(list(dict.fromkeys(str(state.function) for state in stuck)))
        why = f"{len(stuck)} threads wait for locks in {functions}, and none of them can go on"
    else:
        why = f"{first.function} waits for a lock that is not released"
    advice = "Take locks in one order everywhere, never twice, and release them by `with`."
    if first.member.process.parent and len(first.member.process.threads) == 1:
        advice += " A lock that another thread held at a fork stays locked in the child."
    return _finding(path, why, stuck, still[first], advice)


def _leads_nowhere(path: CriticalPath, moment: Moment) -> bool:
    return all(charge.is_idle for charge in path.charges if charge.moment is moment)


def _peers(path: CriticalPath, still: dict[State, list[Moment]]) -> Finding | None:
    waiting = [state for state in still if state.activity is Activity.PEERS and _never_ends(state)]
    if not waiting:
        return None
    moments = still[waiting[0]]
    peers = moments[-1].states[waiting[0].member.group]
    absent = [state for state in peers if state.activity is not Activity.PEERS]
    if any(state not in still for state in absent):
        return None  # it is late, and getting on with its work
    names = listed([_who(path, state) for state in waiting], 3)
    why = f"{names} {'waits' if len(waiting) == 1 else 'wait'} in a collective"
    if absent:
        why += f" that {_who(path, absent[0])} has not joined: it stands in {absent[0].function}"
    advice = "Every rank must make the same collective calls, in the same order."
    return _finding(path, why, absent + waiting, moments, advice)


def _nobody_works(path: CriticalPath, still: dict[State, list[Moment]]) -> Finding | None:
    ends: Counter[State] = Counter()
    followed: set[State] = set()
    for charge in path.charges:
        if charge.end in still:
            ends[charge.end] += round(charge.ns)
            if any(link.waiter.activity is Activity.WORKERS for link in charge.chain):
                followed.add(charge.end)
    for end, ns in ends.most_common():
        if ns < _MOSTLY * _length_ns(end):
            break
        moments = still[end]
        meanwhile = list(moments[len(moments) // 2].all_states())
        if end.activity is Activity.SOCKET and not end.stack.marks & frames.AWAIT and _never_ends(end):
            if end in followed or _is_in_a_step(end):
                why = f"{end.function} waits for a socket that does not answer"
                return _finding(path, why, [end], moments, "Give the call a timeout.")
        elif stuck := _left_waiting(path, end, meanwhile, still):
            shown = dict.fromkeys(f"{s.function} {_doing(s, moments[0])}" for s in (stuck[0], end))
            why = f"{', '.join(shown)}, and nothing in the job is working"
            advice = (
                "Look for a worker that died, a last item that is never sent, or a join() before a queue "
                "is emptied."
            )
            return _finding(path, why, stuck, moments, advice)
    return None


def _left_waiting(
    path: CriticalPath, end: State, meanwhile: list[State], still: Container[State]
) -> list[State]:
    """The threads that wait for one another's queues and ends, unless something outside could wake them."""
    is_service = any(state.wait == "socket" and not state.member.process.is_helper for state in meanwhile)
    if is_service or end.activity not in (Activity.IDLE, Activity.WORKERS) or not _sees_all(path, end):
        return []
    others = [s for s in meanwhile if s is not end and s.stack.own and s.activity is Activity.IDLE]
    needs_others = end.stack.marks & (frames.TRANSFER | frames.POOL_WAIT | frames.WAIT_FOR_BATCH)
    # A lone wait for an event is a way to sleep.
    if not (needs_others or (others and end.activity is Activity.WORKERS)):
        return []
    if any(state not in still and _uses_a_queue(state) for state in others):
        return []
    senders = [s for s in meanwhile if s.stack.marks & frames.SEND and s.wait == "pipe" and not s.stack.own]
    waiting = [state for state in others if state in still]
    # The likeliest cause comes first. A thread that waits for an event is often only a watchdog.
    on_queues = [state for state in waiting if not state.stack.marks & frames.SIGNAL or _uses_a_queue(state)]
    return list(dict.fromkeys([*on_queues, end, *waiting, *senders]))


def _uses_a_queue(state: State) -> bool:
    return bool(state.stack.marks & frames.TRANSFER)


def _sees_all(path: CriticalPath, waiter: State) -> bool:
    """A filter or a failure may have left out the process that it waits for."""
    processes = [process for process in path.job.processes if process.is_python]
    if not all(
        process.threads or process.facts.get("outcome") in ("traced", "exited") for process in processes
    ):
        return False
    uses_processes = any(
        "multiprocess" in f.file or f.is_in("concurrent/futures/process.py")
        for thread in waiter.member.process.threads
        for stack in thread.profile().times
        for f in stack.functions()
    )
    has_workers = any(not child.is_helper for child in waiter.member.process.children)
    return has_workers or not uses_processes


def _is_in_a_step(state: State) -> bool:
    steps = state.member.process.during(model.UNFINISHED_STEPS)
    return any(intervals.common(steps, [(state.start_ns, state.end_ns)]))
