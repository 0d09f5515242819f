"""Which processes a limit keeps, and whose files get the paths that `dyno` prints.

Dynolog knows only processes that imported torch themselves. We know their forked workers and helpers too.
Those must take neither a rank's place under the limit, nor its place in the folder.
"""

import re
from collections.abc import Collection
from enum import IntEnum

from forksafe_prof._control.dynolog.server.targets import Target

_LAUNCHER_OR_LOADER = re.compile(r"(^|/ )(launcher|loader \d+( \(.*\))?)$")
_HELPER = re.compile(r"(^|/ )(resource tracker|fork server|compile sidecar|compile worker( \d+)?)$")


class Kind(IntEnum):
    """Of one request's processes, only the first kind that there is keeps the paths that `dyno` prints."""

    RANK = 0
    TRAINER = 1  # it has no rank that we know of, but it may train
    OTHER = 2


def may_train(target: Target) -> bool:
    """With PyTorch. A forked process is taken for its parent's worker, unless it has joined a group."""
    only_serves = _LAUNCHER_OR_LOADER.search(target.role) or _HELPER.search(target.role)
    return target.has_group or (target.imported_torch and not only_serves)


def kinds_of(targets: Collection[Target]) -> dict[int, Kind]:
    """By pid."""
    has_groups = any(target.has_group for target in targets)
    above_trainers = {pid for target in targets if may_train(target) for pid in target.pids[1:]}

    def is_rank(target: Target) -> bool:
        if target.has_group or not target.member:  # we cannot see a Kineto client's group
            return bool(target.rank)
        # RANK alone is weak evidence: a script that starts the trainer can see it too.
        is_wrapper = target.pid in above_trainers and not target.imported_torch
        return bool(target.rank) and not has_groups and not is_wrapper

    return {t.pid: Kind.RANK if is_rank(t) else Kind.TRAINER if may_train(t) else Kind.OTHER for t in targets}


def in_order(targets: Collection[Target]) -> list[Target]:
    """A limit drops the last, and so never keeps fewer ranks than Dynolog would.

    Those that are surely ranks come first. Any rank that we cannot tell is among the trainers, which keep
    Dynolog's own order: by their pids with their ancestors', sorted.
    """
    kinds = kinds_of(targets)

    def place(target: Target) -> tuple[int, int]:
        is_rank = kinds[target.pid] is Kind.RANK
        if may_train(target):
            # A Kineto client's RANK may only be inherited, so it stays where Dynolog has it.
            return 0, 0 if is_rank and target.member else 1 if target.polls else 2
        if is_rank:
            return 1, 0
        return 3 if _HELPER.search(target.role) else 2, len(target.pids)

    return sorted(targets, key=lambda target: (place(target), sorted(target.pids)))


def set_aside(targets: Collection[Target], recorded: Collection[Target]) -> set[int]:
    """The pids of `targets` whose files would mislead HolisticTraceAnalysis beside those of `recorded`."""
    kinds = kinds_of(targets)
    first = min((kinds[target.pid] for target in recorded), default=Kind.OTHER)
    return {pid for pid, kind in kinds.items() if kind > first}


def shared_ranks(targets: Collection[Target]) -> list[str]:
    """The ranks that several of these have, which are then of different jobs."""
    kinds = kinds_of(targets)
    ranks = [target.rank for target in targets if kinds[target.pid] is Kind.RANK]
    return [rank for rank in dict.fromkeys(ranks) if ranks.count(rank) > 1]
