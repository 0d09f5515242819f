"""The stage of a pipeline that the others wait for."""

from collections import Counter
from collections.abc import Iterator

from forksafe_prof._report import frames
from forksafe_prof._report.findings import chains
from forksafe_prof._report.findings.finding import Finding, listed, percent
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.following import Charge, CriticalPath, split, total_ns
from forksafe_prof._report.path.groups import Group, parent_of, top_of

_LEAST_SHARE = 0.3
_LEAST_LOAD = 0.8
_MOST_OTHER_LOAD = 0.65  # as a share of the slowest stage's
_LEAST_WORK = 0.015
_LEAST_SPARE = 0.1


def find(path: CriticalPath) -> Iterator[Finding]:
    working = (c for c in path.charges if c.end.stack.own and not c.is_idle)
    for stage, charges in split(working, lambda charge: charge.end.member.group).items():
        if not chains.is_costly(path, total_ns(charges), _LEAST_SHARE):
            return
        # A training loop's input is meant to be ahead of it; if it is not, that is input starvation.
        if not any(p.step_ns or p.is_loader or p.rank is not None for p in stage.processes):
            yield from _judge(path, stage, charges)


def _judge(path: CriticalPath, stage: Group, charges: list[Charge]) -> Iterator[Finding]:
    moments = {charge.moment for charge in charges}
    working: Counter[Group] = Counter()
    waiting: Counter[Group] = Counter()
    for moment in path.moments[min(m.index for m in moments) : max(m.index for m in moments) + 1]:
        for state in moment.all_states():
            if state.stack.own and state.activity is not Activity.WORKERS:
                is_idle = state.activity is Activity.IDLE
                (waiting if is_idle else working)[state.member.group] += 1
    loads = {group: working[group] / group.size / len(moments) for group in working + waiting}
    others = [
        group
        for group in loads
        if group is not stage
        and top_of(group.processes[0]) is top_of(stage.processes[0])
        and group not in path.suppliers.background
        and (loads[group] >= _LEAST_WORK or group.has_mark(frames.TRANSFER))
    ]
    load, next_load = loads.get(stage, 0), max((loads[group] for group in others), default=0)
    if not _is_pipeline(stage, charges, others, loads, waiting) or load < _LEAST_LOAD:
        return
    cost_ns = total_ns(charges) * (1 - next_load / load)
    if next_load > _MOST_OTHER_LOAD * load or not chains.is_costly(path, cost_ns):
        return
    if path.spare_ns(charges) < _LEAST_SPARE * total_ns(charges):
        return
    function, _ = chains.main_function(charges)
    title = (
        f"The slowest stage costs {chains.share_of_time(path, cost_ns)}: {stage} is never short of work, "
        f"and {chains.usual_doing(charges)} in {function}"
    )
    advice = f"Speed up {function.name}, or give its stage more workers. Speeding up another would not help."
    finding = chains.finding_of("slow-stage", title, cost_ns, charges, advice)
    shares = [
        f"{group.entry.name if group.entry else group} {percent(min(loads[group], 1))}" for group in others
    ]
    finding.evidence.append(f"meanwhile the other stages work for this much of their time: {listed(shares)}")
    yield finding


def _is_pipeline(
    stage: Group,
    charges: list[Charge],
    others: list[Group],
    loads: dict[Group, float],
    waiting: Counter[Group],
) -> bool:
    """Not a pool with a parent that hands out its tasks, nor a loop with a thread that reads ahead."""
    if (
        total_ns(charge for charge in charges if charge.doing in ("sleep", "socket", "other"))
        > total_ns(charges) / 2
    ):
        # It may be waiting for requests, and then a pool that has room to spare is a healthy service.
        others = [group for group in others if _has_its_own_loop(group)]
        if len(others) == 1 and others[0].size > 1:
            return False
        # A source that waits in its own loop keeps a pace, as a camera's does.
        is_source = all(group.has_mark(frames.RECEIVE) for group in others)
        if is_source and chains.main_function(charges)[0] == stage.entry:
            return False
    if not others or stage.size > max(group.size for group in others):
        return False
    if not any(group.has_mark(frames.TRANSFER) or waiting[group] for group in [stage, *others]):
        return False
    if len(others) > 1:
        return True
    return not _is_first(stage) and loads[others[0]] >= _LEAST_WORK


def _is_first(group: Group) -> bool:
    return group.are_processes and not parent_of(group.processes[0])


def _has_its_own_loop(group: Group) -> bool:
    return _is_first(group) or bool(group.entry and group.entry.is_own_code())
