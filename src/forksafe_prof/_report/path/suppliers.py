"""Whom a thread waits for, when it waits for a queue, a pipe, a result or another's end.

No sample names the other side. But whatever holds a job up never runs out of work, so it is the group that is
busiest during the waits at that site.
"""

from collections import Counter
from collections.abc import Container

from forksafe_prof._report import frames
from forksafe_prof._report.model import Process
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.groups import Group, top_of
from forksafe_prof._report.path.moments import Moment, State
from forksafe_prof._report.stacks import Stack

_Site = tuple[Group, Stack, Stack]

_LEAST_BUSY = 0.3
_ALWAYS = 0.9
_MOSTLY = 0.8
_LEAST_ALIVE = 0.6
_MOST_JUDGED = 300  # moments for each site
_BACKGROUND_CPU = 0.0015  # about that of waking 20 times a second
# How much each counts towards being the one that holds the job up. A wait may itself be for another group.
# A queue for a lock counts more, so that the path goes through it on the way to what its holder waits for.
_WEIGHTS = {Activity.LOCK: 1.3, Activity.WORKERS: 0.9, Activity.SOCKET: 0.7}
_UNLIKELY = 0.5
_NOT_JOINED = 0.75
_OF_A_POOL = frames.THREAD_TASK | frames.POOL_WORKER | frames.POOL_FEEDER | frames.TRANSFER


def busy_share(state: State) -> float:
    """How much of its time it has something to do, whether or not it gets on with that."""
    is_idle = state.activity is Activity.IDLE or (state.activity is Activity.WORKERS and not state.stack.own)
    return state.running if is_idle else 1


class Suppliers:
    def __init__(self, moments: list[Moment]) -> None:
        self._moments = moments
        self._awaited: dict[_Site, set[str]] = {}  # the children that were joined there
        self._waits: dict[_Site, list[Moment]] = {}
        self._ranked: dict[_Site, list[Group]] = {}
        self._loads: dict[Moment, dict[Group, float]] = {}
        self._alive: Counter[Group] = Counter()
        self._uses_sockets: set[Process | None] = set()
        asleep: Counter[_Site] = Counter()
        running: Counter[Group] = Counter()
        for moment in moments:
            for group, states in moment.states.items():
                self._alive[group] += 1
                for site in {state.site for state in states if state.activity is not Activity.WORK}:
                    self._waits.setdefault(site, []).append(moment)
                for state in states:
                    running[group] += round(1e6 * state.running)
                    if state.activity is Activity.SLEEP:
                        asleep[state.site] += 1
                    elif state.wait == "child" and state.subject:
                        self._awaited.setdefault(state.site, set()).add(state.subject)
                    elif state.wait == "socket":
                        self._uses_sockets.add(state.member.process)
        self._tickers = {
            group
            for (group, _, _), count in asleep.items()
            if len(group.members) == 1
            and count >= _MOSTLY * self._alive[group]
            and _outlasts_its_starter(group)
        }
        # A heartbeat looks as busy as a stage that sleeps, but it hardly ever wakes, and it never finishes.
        self.background = {
            group for group in self._tickers if running[group] < 1e6 * _BACKGROUND_CPU * self._alive[group]
        }

    def of(self, moment: Moment, waiter: State, left_out: Container[Group]) -> Group | None:
        if waiter.site not in self._ranked:
            self._ranked[waiter.site] = self._rank(waiter)
        loads = self._loads_at(moment)
        return next((g for g in self._ranked[waiter.site] if g in loads and g not in left_out), None)

    def _loads_at(self, moment: Moment) -> dict[Group, float]:
        """Of the groups that have a busy member."""
        if moment not in self._loads:
            self._loads[moment] = {
                group: sum(busy_share(s) * _WEIGHTS.get(s.activity, 1) for s in states) / len(states)
                for group, states in moment.states.items()
                if any(busy_share(state) >= _LEAST_BUSY for state in states)
            }
        return self._loads[moment]

    def _rank(self, waiter: State) -> list[Group]:
        waits = self._waits[waiter.site]
        judged = waits[:: len(waits) // _MOST_JUDGED + 1]
        load: dict[Group, float] = {}
        busy: Counter[Group] = Counter()
        for moment in judged:
            for group, share in self._loads_at(moment).items():
                load[group] = load.get(group, 0) + share
                busy[group] += 1
        # A sleep or a socket is as a rule for something outside the job. It is for a group, as when a parent
        # polls or a client calls a server, only if that group is nearly always busy meanwhile.
        if waiter.activity in (Activity.SLEEP, Activity.SOCKET):
            load = {
                group: it
                for group, it in load.items()
                if busy[group] >= _least_busy(waiter, group, judged) and self._may_be_polled(waiter, group)
            }
        scores = {group: it * self._likelihood(waiter, group) for group, it in load.items()}
        return sorted((group for group in scores if scores[group]), key=lambda group: -scores[group])

    def _may_be_polled(self, waiter: State, group: Group) -> bool:
        process, other, waits = waiter.member.process, group.processes[0], self._waits[waiter.site]
        if group in self.background:
            return False
        if waiter.stack.marks & frames.AWAIT and waiter.wait != "socket":
            return False
        if waiter.activity is Activity.SOCKET:
            is_no_server = other is process and not any(
                m.thread.marks & frames.AWAIT_REQUEST for m in group.members
            )
            serves = bool({*group.processes, other.parent} & self._uses_sockets)
            return serves and not (is_no_server and len(waits) < _MOSTLY * self._alive[waiter.member.group])
        starts_it = waiter.member.is_first_thread and (other is process or _descends(other, process))
        share = sum(group in moment.states for moment in waits) / self._alive[group]
        if not starts_it or share < _MOSTLY or process.step_ns or group in self._tickers:
            return False
        # A parent that polls stops when its workers are done.
        after = self._moments[waits[-1].index + 1 :]
        return len(after) < len(self._moments) / 50 or group not in self._loads_at(after[len(after) // 4])

    def _likelihood(self, waiter: State, group: Group) -> float:
        process, other, marks = waiter.member.process, group.processes[0], waiter.stack.marks
        if waiter.activity is Activity.PROGRAM:
            return float(any(_was_run_by(it, process, waiter) for it in group.processes))
        if group in self.background:
            return _UNLIKELY * _UNLIKELY
        is_own_thread = process in group.processes
        if marks & frames.WAIT_FOR_BATCH:
            is_likely = _descends(other, process)
        elif marks & (frames.POOL_WAIT | frames.AWAIT):
            is_likely = (
                any(m.thread.marks & _OF_A_POOL for m in group.members)
                if is_own_thread
                else _descends(other, process)
            )
        elif marks & frames.THREAD_JOIN:
            is_likely = is_own_thread
        else:
            is_likely = waiter.wait == "socket" or top_of(other) is top_of(process)
            if not is_likely and waiter.wait != "pipe":
                return 0
        if not is_likely:
            return _UNLIKELY
        return _NOT_JOINED if self._is_never_joined(waiter, group) else 1

    def _is_never_joined(self, waiter: State, group: Group) -> bool:
        """True for a daemon that works beside those that a join waits for."""
        if waiter.stack.marks & frames.THREAD_JOIN:
            return all(member.end_ns >= waiter.member.process.last_sample_ns for member in group.members)
        joined = self._awaited.get(waiter.site, set())
        return bool(joined) and joined.isdisjoint(map(_subject_of, group.processes))


def _least_busy(waiter: State, group: Group, waits: list[Moment]) -> float:
    """A parent also polls while its children's interpreters start and end, when they have no stacks."""
    if waiter.activity is Activity.SLEEP and group.are_processes:
        return max(_ALWAYS * sum(group in moment.states for moment in waits), _LEAST_ALIVE * len(waits))
    return _ALWAYS * len(waits)


def _outlasts_its_starter(group: Group) -> bool:
    (member,) = group.members
    starter = member.process.parent if member.is_first_thread else member.process
    return bool(starter and member.end_ns >= starter.end_ns - starter.life_ns // 20)


def _subject_of(process: Process) -> str:
    return f"pid {process.facts.get('os_pid', process.pid)}"


def _descends(process: Process | None, ancestor: Process) -> bool:
    while process and process.parent is not ancestor:
        process = process.parent
    return process is not None


def _was_run_by(process: Process | None, runner: Process, waiter: State) -> bool:
    """True for a program that `runner` ran and for its descendants, and not for the workers of its pools."""
    while process and process.parent is not runner:
        process = process.parent
    if process and waiter.subject == _subject_of(process):
        return True
    return bool(process and not process.target and not process.is_helper)
