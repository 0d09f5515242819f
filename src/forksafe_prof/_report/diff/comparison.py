"""Two jobs' differences as plain data: what --json prints, and what the terminal shows."""

import math
from statistics import variance
from typing import Any

from forksafe_prof._base.errors import FsprofError
from forksafe_prof._report import stretch, thinned
from forksafe_prof._report.diff import noise, work
from forksafe_prof._report.diff.changes import Change, RoleChanges, Side
from forksafe_prof._report.diff.matching import Functions, match_roles
from forksafe_prof._report.diff.runs import OUTSIDE, RUN, SECOND, STEP, Run
from forksafe_prof._report.findings import missing
from forksafe_prof._report.findings.finding import counted, percent
from forksafe_prof._report.model import Job
from forksafe_prof._report.thinned import Need

Comparison = dict[str, Any]
SLOWER, FASTER, SAME, UNKNOWN = "slower", "faster", "same", "unknown"

BUSY_SHARE = 0.05  # of the cores' time
_MOST_ROLE_NOTES = 8
_LEAST_CHANGE = 0.02  # of the run or step
_EXIT_NS = 50_000_000  # by which starting and ending processes can differ


def compare(before_job: Job, after_job: Job) -> Comparison:
    wholes = Run(before_job), Run(after_job)
    for run in wholes:
        if not run.processes:
            raise FsprofError(f"cannot compare {run.job.files[0]}: no process recorded anything in it")
    has_steps = all(run.step_count for run in wholes)
    before, after = runs = _compared(wholes[0], has_steps), _compared(wholes[1], has_steps)
    are_whole = all(run.is_whole for run in wholes)
    per = STEP if before.steps and after.steps else RUN if are_whole else SECOND
    if per != STEP:
        before, after = runs = wholes
    functions, waiters = Functions(before, after), work.outside_waiters(before) | work.outside_waiters(after)
    old = Side(before, work.Meter(before, functions.before, waiters))
    new = Side(after, work.Meter(after, functions.after, waiters))
    pairs = match_roles(before, after)
    roles = [RoleChanges(pair, old, new, per) for pair in pairs]
    changes = _largest_first(_fold_moves([change for role in roles for change in role.work()], *runs))
    verdict = _verdict(before, after, per, roles, changes)
    # Kineto's profiler is started around some steps, so what lies outside them is not the rest of a run.
    has_outside = per == STEP and are_whole and all(p.facts.get("new") for run in wholes for p in run.roots)
    sees_outside = has_outside and runs == wholes
    outside = [it for pair in pairs if sees_outside for it in RoleChanges(pair, old, new, OUTSIDE).work()]
    has_changed = bool(changes) or verdict in (SLOWER, FASTER)
    return {
        "per": per,
        "before_s": before.length_ns(per) / 1e9,
        "after_s": after.length_ns(per) / 1e9,
        "verdict": verdict,
        "changes": _as_data(changes),
        "unsure": _as_data([it for role in roles for it in role.unsure]),
        "phases": _as_data([it for role in roles if has_changed for it in role.phases()]),
        "waits": _as_data([it for role in roles if has_changed for it in role.waits()]),
        "outside_steps": _as_data(outside),
        "runs_are_comparable": per == RUN or (has_outside and wholes[0].step_count == wholes[1].step_count),
        "before": _describe(wholes[0]),
        "after": _describe(wholes[1]),
        "notes": _notes(before, after, per, roles),
    }


def _compared(run: Run, has_steps: bool) -> Run:
    """A thinned trace's steps are compared where all their details are, and samples show what each ran."""
    is_blurred = any(
        end - start < thinned.shortest_ns(process, start)
        for process in (run.processes if run.steps else ())
        if process.blurred
        for start, end in run.windows(process, STEP).stretches
    )
    needs_recent = has_steps and (is_blurred or thinned.lacks(run.processes, ~Need.FORKS))
    recent = thinned.recent(run.job) if needs_recent else None
    if recent and (part := Run(recent.job)).steps:
        return part
    if thinned.lacks(run.processes, Need.LOOP):
        run.steps = {}
    return run


def _largest_first(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: -abs(change.pair.change_ns))


def _as_data(changes: list[Change]) -> list[dict[str, Any]]:
    return [change.as_data() for change in _largest_first(changes)]


def _describe(run: Run) -> dict[str, Any]:
    return {
        "file": run.job.files[0],
        "duration_s": run.job.duration_ns / 1e9,
        "steps": run.step_count,
        "processes": sum(process.count for process in run.processes),
        "other_work_share": run.others_share,
    }


def _fold_moves(changes: list[Change], before: Run, after: Run) -> list[Change]:
    """Work that moved between a main process and its workers is one change: the main process's."""
    lone = [change for change in changes if not change.pair.before.ns or not change.pair.after.ns]
    in_loop = {it for it in lone if before.has_loop(it.role.before) or after.has_loop(it.role.after)}
    in_workers = {(it.function, it.pair.change_ns > 0): it for it in lone if it not in in_loop}
    for change in in_loop:
        change.moved = in_workers.pop((change.function, change.pair.change_ns < 0), None)
    folded = {change.moved for change in lone}
    return [change for change in changes if change not in folded]


def _verdict(before: Run, after: Run, per: str, roles: list[RoleChanges], changes: list[Change]) -> str:
    if per == SECOND:
        return UNKNOWN
    change_ns = after.length_ns(per) - before.length_ns(per)
    shorter_ns = min(before.length_ns(per), after.length_ns(per))
    chance_ns = noise.LEAST_RATIO * shorter_ns
    if per == STEP:
        lengths = before.step_lengths_ns, after.step_lengths_ns
        error_ns = math.sqrt(sum(variance(map(float, it)) / len(it) for it in lengths if len(it) > 1))
        chance_ns = math.hypot(chance_ns, noise.DEVIATIONS * error_ns)
    else:
        starts_ns = (
            it.before.sum_ns(work.START_UP) / max(sum(p.count for p in it.role.before), 1) for it in roles
        )
        chance_ns += _EXIT_NS + noise.DEVIATIONS * noise.START_UP * sum(starts_ns)
    # Other work explains as much of the longer run as it took of the cores, if the job queued for them.
    longer = after if change_ns > 0 else before
    measured = [role.after if longer is after else role.before for role in roles]
    queued_ns = sum(it.sum_ns(work.QUEUEING) for it in measured)
    queued = queued_ns / max(queued_ns + sum(it.sum_ns(work.WORK, work.START_UP) for it in measured), 1)
    chance_ns += min(queued, 2 * (longer.others_share or 0)) * longer.length_ns(per)
    is_explained = sum(change.pair.change_ns for change in changes) * change_ns > 0
    if abs(change_ns) > (_LEAST_CHANGE * shorter_ns if is_explained else chance_ns):
        return SLOWER if change_ns > 0 else FASTER
    return SAME


def _notes(before: Run, after: Run, per: str, roles: list[RoleChanges]) -> list[str]:
    notes, named = [], {"BEFORE": before, "AFTER": after}
    if per == SECOND:
        timed = [name for name, run in named.items() if not run.is_whole]
        notes.append(
            f"{' and '.join(timed)} {'are timed captures' if timed[1:] else 'is a timed capture'}, whose "
            "length says nothing. In a busy process, one function's gain is the others' loss. To compare "
            "speed, call forksafe_prof.step() for each piece of work, or trace whole runs."
        )
    if per != STEP:
        notes += [f"Only {name} has steps, so they are not compared." for name in named if named[name].steps]
    for name, run in named.items():
        if run.job.whole:
            notes.append(f"{name} was thinned, so its steps are those of {stretch.last_in_words(run.job)}.")
        elif thinned.lacks(run.processes, Need.LOOP | Need.OPERATORS | Need.GPU | Need.STACKS):
            notes.append(f"{name} was thinned, and kinds of event that it has only some of are not compared.")
        elif per == STEP and any(process.blurred for process in run.processes):
            notes.append(f"{name} has coarse samples, so a change must be larger to stand out.")
        if per == STEP and run.warm_up_count:
            notes.append(
                f"{name} begins with {counted(run.warm_up_count, 'slow step')}, left out as warm-up."
            )
        if per == RUN and any(p.facts.get("new") and not p.facts.get("returned") for p in run.roots):
            notes.append(
                f"{name}'s program failed or was stopped, or its capture was; it may not be a whole run."
            )
        if any(device.owner is None for device in run.job.devices):
            notes.append(f"{name} does not say whose some of its GPU work is, so that is not compared.")
        notes += [f"{it.title} in {name}; `fsprof report` says why." for it in missing.find(run.job)]
    shares = before.others_share, after.others_share
    if max(share or 0 for share in shares) >= BUSY_SHARE:
        one, other = ("an unknown part" if share is None else percent(share) for share in shares)
        notes.append(
            f"Other work took {one} of the cores' time in BEFORE, and {other} in AFTER. That stretches the "
            "run, its steps and its waits."
        )
    about_roles = [note for role in roles for note in _role_notes(role, per)]
    notes += about_roles[:_MOST_ROLE_NOTES]
    if (more := len(about_roles) - _MOST_ROLE_NOTES) > 0:
        notes.append(f"And {more:,} more such differences in roles.")
    if not any(process.threads for run in named.values() for process in run.processes):
        notes.append("Neither trace has stacks or spans, so no function is compared.")
    return notes


def _role_notes(role: RoleChanges, per: str) -> list[str]:
    notes, name, counts = (
        [],
        role.role.name,
        [sum(p.count for p in it) for it in (role.role.before, role.role.after)],
    )
    if counts[0] != counts[1] and not any(p.is_helper for p in role.role.before + role.role.after):
        notes.append(
            f"{name}: {counted(counts[0], 'process', 'processes')} in BEFORE, and {counts[1]:,} in AFTER."
        )
    if not role.has_like_stacks:
        is_thinned = thinned.lacks(role.role.before + role.role.after, Need.STACKS)
        why = "short calls were left out" if is_thinned else "only one trace has Python stacks"
        notes.append(f"{name}: {why}, so its functions are not compared.")
    elif all(counts) and {p.source for p in role.role.before} - {""} != {
        p.source for p in role.role.after
    } - {""}:
        notes.append(f"{name}: the traces recorded it in different ways, which itself changes its times.")
    if (share := role.alike_share) and per != SECOND:
        why = "more work, or a slower machine" if share > 0 else "less work, or a faster machine"
        notes.append(f"{name}: its functions all changed alike, by {share:+.0%}. That is {why}.")
    return notes
