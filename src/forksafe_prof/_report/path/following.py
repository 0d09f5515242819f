"""Follows each moment's waits from the job's first thread, and charges its time to where they end."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, TypeVar

from forksafe_prof._report import intervals
from forksafe_prof._report.frames import Function
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.groups import Group, groups_of, parent_of
from forksafe_prof._report.path.locks import Locks
from forksafe_prof._report.path.moments import Moment, State, moments_of
from forksafe_prof._report.path.sites import correct_activities
from forksafe_prof._report.path.suppliers import Suppliers, busy_share

RUNNING = "running"
_LONGEST_CHAIN = 8
_LEAST_SHARE = 0.02  # of a thread's own time; smaller parts go with the larger, which bounds the charges
_FOR_OTHERS = (Activity.IDLE, Activity.WORKERS, Activity.LOCK)
_WAITER = attrgetter("waiter")
_Key = TypeVar("_Key", bound=Hashable)


class Link(NamedTuple):
    """A wait that was followed."""

    waiter: State
    held_at: Function | None = None  # for a lock: the holder's line in the function that took it


@dataclass(slots=True, eq=False)
class Charge:
    moment: Moment
    ns: float
    chain: tuple[Link, ...]
    end: State
    doing: str  # RUNNING, or what `end` waits for

    @property
    def is_idle(self) -> bool:
        """It ends in a wait for others, and none of them was doing anything."""
        return self.doing != RUNNING and self.end.activity in _FOR_OTHERS

    def states(self) -> list[State]:
        return [*map(_WAITER, self.chain), self.end]

    def link(self, activity: Activity) -> tuple[Link, State] | None:
        """The first wait of this kind, and the thread that it was for."""
        for index, link in enumerate(self.chain):
            if link.waiter.activity is activity:
                return link, self.states()[index + 1]
        return None


def total_ns(charges: Iterable[Charge]) -> int:
    return round(sum([charge.ns for charge in charges]))


def split(charges: Iterable[Charge], key: Callable[[Charge], _Key | None]) -> dict[_Key, list[Charge]]:
    """The largest first. Those whose key is None are left out."""
    found: dict[_Key, list[Charge]] = {}
    for charge in charges:
        if (value := key(charge)) is not None:
            found.setdefault(value, []).append(charge)
    return dict(sorted(found.items(), key=lambda item: -total_ns(item[1])))


def largest(charges: Iterable[Charge], key: Callable[[Charge], _Key | None]) -> _Key | None:
    return next(iter(split(charges, key)), None)


class CriticalPath:
    """Its charges add up to the time for which the job had a thread with a stack."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.groups = groups_of(job)
        self.moments = moments_of(job, self.groups)
        self.moment_ns = job.duration_ns / max(len(self.moments), 1)
        correct_activities(job, self.moments)
        self.locks, self.suppliers = Locks(self.moments), Suppliers(self.moments)
        self._gil_holders: tuple[Moment | None, list[State]] = None, []  # the likeliest first
        self.charges: list[Charge] = []
        for moment in self.moments:
            job.on_work()
            self.charges += self._charges_at(moment)

    @cached_property
    def own_ns(self) -> int:
        """The job's time, less its imports, which take long beside a short trial run."""
        importing = (charge for charge in self.charges if charge.end.stack.importing)
        return self.job.duration_ns - total_ns(importing)

    @cached_property
    def cores(self) -> dict[str, float]:
        """By host, where the trace says."""
        found: dict[str, float] = {}
        for process in self.job.processes:
            if isinstance(cores := process.facts.get("cores"), int | float) and 0 < cores < 1e6:
                found[process.host] = max(found.get(process.host, 0), cores)
        return found

    def spare_ns(self, charges: Iterable[Charge]) -> int:
        """The most that these moments could be shortened by overlapping work: cores in use stay in use."""
        hosts = {charge.moment: charge.end.member.process.host for charge in charges}
        used = sum(min(m.wanted.get(host, 0) / self.cores.get(host, 1e9), 1) for m, host in hosts.items())
        return round(max(len(hosts) - used, 0) * self.moment_ns)

    def through(self, group: Group) -> list[Charge]:
        return self._through.get(group, [])

    @cached_property
    def _through(self) -> dict[Group, list[Charge]]:
        found: dict[Group, list[Charge]] = {}
        for charge in self.charges:
            for state in charge.states():
                found.setdefault(state.member.group, []).append(charge)
        return found

    def moments_in(self, stretches: Iterable[Interval]) -> set[Moment]:
        times = ((moment.time_ns, moment.time_ns + 1, moment) for moment in self.moments)
        return {row[2] for _, _, row in intervals.pieces(times, stretches)}

    def intervals_of(self, charges: Iterable[Charge]) -> Iterator[Interval]:
        def edge(index: int) -> int:
            return self.job.start_ns + round(index * self.moment_ns)

        indexes = sorted({charge.moment.index for charge in charges})
        return intervals.union((edge(index), edge(index + 1)) for index in indexes)

    @cached_property
    def _roots(self) -> set[Group]:
        """The loops of the processes that no other traced one started."""
        members = [
            member
            for group in self.groups
            for member in group.members
            if member.thread is member.process.main and not parent_of(member.process)
        ]
        return {member.group for member in members}

    def _charges_at(self, moment: Moment) -> list[Charge]:
        """Several roots share the moment, apart from those that have nothing to wait for."""
        found = [
            list(self._charge(moment, [(state, self.moment_ns / len(states)) for state in states], ()))
            for group, states in moment.states.items()
            if group in self._roots
        ]
        found = [charges for charges in found if not all(charge.is_idle for charge in charges)] or found
        for charge in (charge for charges in found for charge in charges):
            charge.ns /= len(found)
        return [charge for charges in found for charge in charges]

    def _charge(
        self, moment: Moment, parts: list[tuple[State, float]], chain: tuple[Link, ...]
    ) -> Iterator[Charge]:
        waits: dict[Hashable, tuple[State, float]] = {}
        for state, ns in parts:
            running = round(state.running) if abs(state.running - 0.5) > 0.5 - _LEAST_SHARE else state.running
            if running:
                yield Charge(moment, ns * running, chain, state, RUNNING)
            if running == 1:
                continue
            if state.activity in (Activity.WORK, Activity.MANAGER) or len(chain) == _LONGEST_CHAIN:
                yield Charge(moment, ns * (1 - running), chain, state, state.wait)
                continue
            # Threads that wait for the same thing are followed once.
            is_local = state.activity is Activity.GIL or state.waits_privately
            key = state.site, state.activity, state.member.process if is_local else None
            first, so_far_ns = waits.get(key, (state, 0))
            waits[key] = first, so_far_ns + ns * (1 - running)
        for state, ns in waits.values():
            yield from self._follow(moment, state, ns, chain)

    def _follow(self, moment: Moment, waiter: State, ns: float, chain: tuple[Link, ...]) -> Iterator[Charge]:
        before = [*(link.waiter for link in chain), waiter]
        link, following = Link(waiter), list[State]()
        if waiter.activity is Activity.GIL:
            if holder := self._gil_holder(moment, waiter):
                queued_ns = ns * (1 - holder.running) if holder.wait == "core" else 0
                for part_ns, doing in ((ns - queued_ns, RUNNING), (queued_ns, "core")):
                    if part_ns:
                        yield Charge(moment, part_ns, (*chain, link), holder, doing)
                return
        elif waiter.activity is Activity.LOCK:
            if (held := self.locks.holder(moment, waiter)) and held.state not in before:
                link, following = Link(waiter, held.line), [held.state]
        elif waiter.activity is Activity.PEERS:
            following = [s for s in moment.states[waiter.member.group] if s.activity is not Activity.PEERS]
        elif group := self.suppliers.of(moment, waiter, [state.member.group for state in before]):
            yield from self._charge_busy(moment, moment.states[group], ns, (*chain, link))
            return
        if following:
            yield from self._charge(moment, [(s, ns / len(following)) for s in following], (*chain, link))
        else:
            yield Charge(moment, ns, chain, waiter, waiter.wait)

    def _charge_busy(
        self, moment: Moment, states: list[State], ns: float, chain: tuple[Link, ...]
    ) -> Iterator[Charge]:
        """The members of a group share its time, as far as each has work."""
        shares = {state: busy_share(state) for state in states}
        each_ns = ns / sum(shares.values())
        for state, share in shares.items():
            if 0 < share < 1:
                yield Charge(moment, each_ns * share, chain, state, RUNNING)
        yield from self._charge(moment, [(s, each_ns) for s in states if shares[s] == 1], chain)

    def _gil_holder(self, moment: Moment, waiter: State) -> State | None:
        if self._gil_holders[0] is not moment:
            running = (
                state for state in moment.all_states() if state.holds_gil or state.running > _LEAST_SHARE
            )
            self._gil_holders = moment, sorted(running, key=lambda s: (s.holds_gil, s.running), reverse=True)
        process = waiter.member.process
        return next(
            (s for s in self._gil_holders[1] if s.member.process is process and s is not waiter), None
        )
