"""Who waits for whom, in words. Two looks cannot tell a slow rank from a hung one, so none is called hung."""

import itertools
from collections.abc import Iterator

from forksafe_prof._report.live.places import BACKWARD, COLLECTIVE, GPU_SYNC, StackData

MAY_WAIT = (COLLECTIVE, BACKWARD, GPU_SYNC)
_MOST_RUNS = 8
_MOST_CALLS = 3
_CAVEATS = {
    BACKWARD: "DDP waits for the other ranks inside backward, but a stack does not tell that from work.",
    GPU_SYNC: "A wait for the GPU may be for a collective that was queued there, or for any other kernel.",
}
_QUEUED = (
    "With NCCL a collective returns once it is queued, and its rank waits at a later line that needs the "
    "GPU's result. So a rank that is elsewhere may have joined it already."
)
_IN_C = "A wait in C shows only as the line that called it, as with MPI, Work.wait() or a GPU's .item()."
_SAME_CALL = "The transfer or the network may be slow, or their groups, sizes or earlier calls may differ."
_IN_A_LOOP = "but ran in between. With no steps to go by, that may be a healthy loop."
_SLOW = "A slow rank looks the same as a stuck one: ask again to see whether they have moved on."

_Ranks = list[StackData]


def name_ranks(numbers: list[int]) -> str:
    """Such as `ranks 0-2, 5`."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MOST_RUNS]]
    more = sum(map(len, runs[_MOST_RUNS:]))
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(words)}" + (f" and {more} more" if more else "")


def judge(world: StackData) -> StackData:
    seen = [rank for rank in world["ranks"] if rank["second_look"]]
    # A rank that is stopped may be so inside the collective, so it is not called absent.
    silent = [rank["rank"] for rank in world["ranks"] if not rank["second_look"]]
    still = [rank for rank in seen if rank["stood_still"]]
    waiting = [rank for rank in still if rank["activity"] in MAY_WAIT] or _majority(still, len(seen))
    present = set(_numbers(waiting))
    absent = [rank["rank"] for rank in seen if rank["rank"] not in present] if waiting else []
    if not waiting:
        kind, text = "unclear" if still or silent else "moving", _without_waiters(seen)
    elif absent:
        kind, text = _absent(absent, waiting)
    elif len(_by_place(waiting)) > 1:
        kind, text = "different", _different(waiting)
    elif silent or world["unseen"] or not world["world_size"]:
        kind, text = "incomplete", f"{_stand(waiting)}."
    else:
        kind, text = "together", f"{_stand(waiting)}, and no rank is missing."
    # Without steps, only a sleep that lasted shows that the second look did not see a later round of a loop.
    if waiting and not silent and not any(rank["slept"] or rank["step"] is not None for rank in still):
        kind, text, absent = "unclear", f"{_stand(waiting)}, {_IN_A_LOOP}", []
    if silent:
        text += f" {_subject(silent)} did not answer."
    if world["unseen"]:
        text += f" {_subject(world['unseen'], 'was', 'were')} not seen."
    notes = list(_notes(world, kind, waiting)) if still else []
    roles = {"waiting": _numbers(waiting), "absent": absent, "silent": silent}
    return {"kind": kind, "text": text.strip(), "notes": notes} | roles


def _majority(still: _Ranks, seen: int) -> _Ranks:
    """Where no stack shows a wait: those that stand at one place, if they are most of those seen."""
    most = max(_by_place(still), key=len, default=[])
    return most if 2 * len(most) > seen else []


def _by_place(ranks: _Ranks) -> list[_Ranks]:
    alike: dict[object, _Ranks] = {}
    for rank in ranks:
        alike.setdefault((rank["place"], rank["step"]), []).append(rank)
    return list(alike.values())


def _without_waiters(seen: _Ranks) -> str:
    moved, still = ([r["rank"] for r in seen if r["stood_still"] is is_still] for is_still in (False, True))
    sentences = [f"{_subject(moved)} moved on between the looks."] if moved else []
    if still:
        sentences.append(f"{_subject(still)} did not move, but no stack shows a collective.")
    return " ".join(sentences)


def _absent(absent: list[int], waiting: _Ranks) -> tuple[str, str]:
    sure = [rank for rank in waiting if _is_one_wait([rank])]
    if not sure:
        return "apart", f"{_stand(waiting)}, and {name_ranks(absent)} {_be(absent, 'was', 'were')} not."
    others = f"{name_ranks(_numbers(sure))} {_be(sure, 'waits', 'wait')}"
    return "absent", f"{_subject(absent, 'is', 'are')} not in the {_calls(sure)} that {others} in."


def _different(waiting: _Ranks) -> str:
    groups = sorted(_by_place(waiting), key=len)
    steps_differ = len({rank["step"] for rank in waiting}) > 1
    parts = [
        f"{name_ranks(_numbers(group))} in {_calls(group)}" + f" of step {group[0]['step']}" * steps_differ
        for group in groups[:_MOST_CALLS]
    ]
    more = f"; and {len(groups) - _MOST_CALLS} more" if len(groups) > _MOST_CALLS else ""
    how = ", by different lines" if not steps_differ and len({rank["call"] for rank in waiting}) == 1 else ""
    return f"The ranks are in different calls{how}: {'; '.join(parts)}{more}."


def _is_one_wait(ranks: _Ranks) -> bool:
    """Ranks that woke between the looks may have gone round a loop, and into the same line again."""
    return all(rank["activity"] == COLLECTIVE and rank["slept"] for rank in ranks)


def _stand(ranks: _Ranks) -> str:
    if _is_one_wait(ranks):
        return f"{_subject(_numbers(ranks), 'waits', 'wait')} in {_calls(ranks)}"
    where = f"in {_calls(ranks)}" if ranks[0]["activity"] in MAY_WAIT else "at one line"
    return f"{_subject(_numbers(ranks), 'was', 'were')} {where} at both looks"


def _notes(world: StackData, kind: str, waiting: _Ranks) -> Iterator[str]:
    steps = {rank["rank"]: rank["step"] for rank in world["ranks"] if rank["step"] is not None}
    least, most = min(steps.values(), default=0), max(steps.values(), default=0)
    if least < most:
        behind = [number for number, step in steps.items() if step == least]
        yield f"{_subject(behind, 'is', 'are')} in step {least}, and the furthest in step {most}."
    if kind == "together" and _is_one_wait(waiting):
        yield _SAME_CALL
    activities = {rank["activity"] for rank in waiting}
    yield from (text for activity, text in _CAVEATS.items() if activity in activities)
    if world["backend"] not in ("", "gloo", "mpi"):  # a group with several backends has none of their names
        yield _QUEUED
    elif not activities & set(MAY_WAIT):
        yield _IN_C
    yield _SLOW


def _calls(ranks: _Ranks) -> str:
    names = ("backward" if rank["activity"] == BACKWARD else rank["call"] for rank in ranks)
    return " or ".join(list(dict.fromkeys(names))[:_MOST_CALLS])


def _numbers(ranks: _Ranks) -> list[int]:
    return [rank["rank"] for rank in ranks]


def _be(subjects: list[int] | _Ranks, singular: str, plural: str) -> str:
    return singular if len(subjects) == 1 else plural


def _subject(numbers: list[int], singular: str = "", plural: str = "") -> str:
    """The start of a sentence, with its verb."""
    return f"{name_ranks(numbers).capitalize()} {_be(numbers, singular, plural)}".rstrip()
