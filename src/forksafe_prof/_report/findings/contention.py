"""Threads that queue for a lock, or for the GIL."""

from collections import Counter
from collections.abc import Iterator

from forksafe_prof._report import frames
from forksafe_prof._report.findings import chains
from forksafe_prof._report.findings.finding import Finding, duration
from forksafe_prof._report.frames import Function
from forksafe_prof._report.path import locks
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.following import Charge, CriticalPath, Link, largest, split, total_ns
from forksafe_prof._report.path.groups import Member
from forksafe_prof._report.path.moments import State
from forksafe_prof._report.path.suppliers import busy_share


def find(path: CriticalPath) -> Iterator[Finding]:
    for finding in (_lock(path), _gil(path)):
        if finding:
            yield finding


def _waits(path: CriticalPath, activity: Activity) -> dict[Charge, tuple[Link, State]]:
    """Each charge that went through such a wait, with the wait and the holder; not a pool's feeders."""
    found = {c: found for c in path.charges if not c.is_idle and (found := c.link(activity))}
    return {c: wait for c, wait in found.items() if not wait[0].waiter.stack.marks & frames.POOL_FEEDER}


def _are_peers(waiter: State, holder: State) -> bool:
    """A thread that only waits for the holder's results is no sooner done than the holder is."""
    collects = waiter.stack.marks & (frames.POOL_WAIT | frames.THREAD_JOIN)
    return waiter.member.group is holder.member.group or bool(collects and holder.member.group.size > 1)


def _cost_ns(path: CriticalPath, waits: dict[Charge, tuple[Link, State]]) -> int:
    """Peers that no longer took turns would each need a core, so their loss is bounded by the spare ones."""
    among_peers = [c for c, (link, holder) in waits.items() if _are_peers(link.waiter, holder)]
    peers_ns = total_ns(among_peers)
    others_ns = total_ns(waits) - peers_ns
    if not (group := largest(among_peers, lambda charge: waits[charge][1].member.group)):
        return others_ns
    # If turns are unfair, those that went first stand idle at the end, for as long as the last one waited.
    through, activity = path.through(group), waits[among_peers[0]][0].waiter.activity
    waited: Counter[Member] = Counter()
    idle = 0.0
    for moment in {charge.moment for charge in through}:
        waited.update(state.member for state in moment.states[group] if state.activity is activity)
        idle += 1 - sum(map(busy_share, moment.states[group])) / group.size
    unfair_ns = min(
        idle * path.moment_ns, max(waited.values(), default=0) * path.moment_ns - peers_ns, peers_ns
    )
    return others_ns + min(peers_ns + max(round(unfair_ns), 0), path.spare_ns(through))


def _lock(path: CriticalPath) -> Finding | None:
    waits = _waits(path, Activity.LOCK)
    if not chains.is_costly(path, cost_ns := _cost_ns(path, waits)):
        return None

    def holding_function(charge: Charge) -> Function:
        link, holder = waits[charge]
        if link.held_at and link.held_at.is_own_code():
            return next((f for f in holder.stack.functions() if f[:2] == link.held_at[:2]), holder.function)
        return holder.function

    holding, charges = next(iter(split(waits, holding_function).items()))
    inner, inside = chains.main_function(charges)
    doing = chains.usual_doing(inside)
    group = largest(charges, lambda charge: waits[charge][0].waiter.member.group)
    title = (
        f"{chains.share_of_time(path, cost_ns)} is lost to a lock: {group} queued for it, "
        f"and {holding} holds it while it {doing}" + (f" in {inner}" if inner != holding else "")
    )
    what = "the work" if doing == "computes" else "the wait"
    advice = f"Move {what} in {inner.name} out of the lock, or give each worker or key a lock of its own."
    finding = chains.finding_of("lock-contention", title, cost_ns, charges, advice)
    place = largest(charges, lambda charge: locks.place_of(waits[charge][0].waiter.lines))
    finding.evidence.insert(0, f"they take it at {place}")
    if holding != inner:
        finding.function = holding
        finding.hot_line = largest(charges, lambda charge: waits[charge][0].held_at)
    return finding


def _gil(path: CriticalPath) -> Finding | None:
    waits = _waits(path, Activity.GIL)
    if not chains.is_costly(path, cost_ns := _cost_ns(path, waits)):
        return None
    charges = list(waits)
    function, _ = chains.main_function(charges)
    waiters = largest(charges, lambda charge: waits[charge][0].waiter.member.group)
    holders = largest(charges, lambda charge: charge.end.member.group)
    title = f"{chains.share_of_time(path, cost_ns)} is lost to the GIL: {waiters} queued for it, and "
    title += f"{function} holds it" + ("" if holders is waiters else f" in {holders}")
    advice = (
        f"Only one thread runs Python at a time. Run {function.name} in processes, as with "
        "ProcessPoolExecutor, or in a library that releases the GIL."
    )
    finding = chains.finding_of("gil-contention", title, cost_ns, charges, advice)
    if cost_ns < 0.95 * total_ns(charges):
        finding.evidence.append(
            f"the queueing took {duration(total_ns(charges))}, and is lost only while a core was free"
        )
    return finding
