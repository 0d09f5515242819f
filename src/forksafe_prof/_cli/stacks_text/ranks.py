"""Where a distributed job's ranks stand, and the verdict."""

from collections.abc import Iterator

from forksafe_prof._cli import terminal
from forksafe_prof._cli.frames import describe_frame
from forksafe_prof._cli.stacks_text.words import format_age, name_pid, show_source
from forksafe_prof._report.live import places
from forksafe_prof._report.live.places import StackData
from forksafe_prof._report.live.verdict import name_ranks

_MOST_PLACES = 12
_MOST_NAMES = 3
_UNSEEN = (
    "not seen: ended, not armed, not yet in the group, or left out by the filters or the choice of hosts"
)


def describe_world(world: StackData) -> Iterator[str]:
    yield from ("", _heading(world))
    verdict = world["verdict"]
    alike: dict[object, list[StackData]] = {}
    for rank in world["ranks"]:
        # The line at which a moving rank happened to be says nothing, unless others wait for it.
        place = None if verdict["kind"] == "moving" else rank["place"]
        key = (place, rank["step"], _later_step(rank), rank["stood_still"], rank["reason"])
        alike.setdefault(key, []).append(rank)
    absent = set(verdict["absent"])
    groups = sorted(alike.values(), key=lambda ranks: (ranks[0]["rank"] not in absent, len(ranks)))
    for ranks in groups[:_MOST_PLACES]:
        if verdict["kind"] == "moving":
            yield f"  {_who(ranks)}"
        else:
            yield from _describe_place(ranks)
    if rest := sum(map(len, groups[_MOST_PLACES:])):
        yield f"  ... and {rest} more; --json lists them all"
    if world["unseen"]:
        yield f"  {name_ranks(world['unseen'])}: {_UNSEEN}"
    for worker in world["silent_siblings"][:_MOST_NAMES]:
        yield f"    {name_pid(worker)} has the ranks' parent, and did not answer: {worker['reason']}"
    yield from (verdict["text"], *(f"  {note}" for note in verdict["notes"]))


def _heading(world: StackData) -> str:
    jobs = [terminal.shorten(job, 64) for job in world["jobs"]]
    name = f"job {jobs[0]}" if len(jobs) == 1 else f"jobs {_few(jobs)}, taken as one"
    facts = [f"world size {world['world_size'] or 'unknown'}", *filter(None, [world["backend"]])]
    if gaps := [rank["second_look"]["after_s"] for rank in world["ranks"] if rank["second_look"]]:
        facts.append(f"two looks {format_age(min(gaps))} apart")
    return f"Ranks of {name} ({', '.join(facts)}):"


def _describe_place(ranks: list[StackData]) -> Iterator[str]:
    first = ranks[0]
    if not first["answered"]:
        yield f"  {_who(ranks)}: no answer: {first['reason']}"
        return
    if first["activity"] == places.BATCH:
        doing = "in a DataLoader, for its next batch"
    else:
        doing = (
            f"in {first['call']}"
            if first["call"]
            else "at this line"
            if first["line"]
            else "in no Python frame"
        )
    motion = "" if first["stood_still"] else ", then moved on" if first["second_look"] else ", then no answer"
    yield f"  {_who(ranks)}: {doing}{motion}"
    if first["through"]:
        yield f"      through {describe_frame(first['through'])}"
    yield from _describe_line(first["line"], "      ")
    loaders = [loader for rank in ranks for loader in rank["loaders"]]
    for loader in loaders[:_MOST_NAMES]:
        doing = "is making a batch" if loader["answered"] else f"did not answer: {loader['reason']}"
        yield f"      {name_pid(loader)} ({terminal.shorten(loader['role'] or '?', 60)}) {doing}"
        yield from _describe_line(loader["line"], "        ")
    if len(loaders) > _MOST_NAMES:
        yield f"      ... and {len(loaders) - _MOST_NAMES} more of their workers"


def _describe_line(line: StackData | None, indent: str) -> Iterator[str]:
    if line:
        yield indent + describe_frame(line)
        if line["text"]:
            yield f"{indent}  {show_source(line['text'])}"


def _who(ranks: list[StackData]) -> str:
    """They are in the same step."""
    first, who = ranks[0], name_ranks([rank["rank"] for rank in ranks])
    if len(ranks) == 1:
        thread = f", thread {first['tid']}" if first["tid"] not in (None, first["pid"]) else ""
        who += f" ({name_pid(first)}{thread})"
    if first["step"] is None:
        return who
    if _later_step(first):
        return f"{who}, step {first['step']} and then {_later_step(first)}"
    ages = [rank["step_age_s"] for rank in ranks if rank["step_age_s"] is not None]
    return f"{who}, step {first['step']}" + (f" for {format_age(min(ages))}" if ages else "")


def _later_step(rank: StackData) -> int | None:
    """None unless it had changed by the second look."""
    step: int | None = (rank["second_look"] or {}).get("step")
    return None if step == rank["step"] else step


def _few(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
