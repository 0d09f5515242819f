"""Where each rank of each distributed job stands, as plain data, which docs/hangs.md describes."""

import itertools

from forksafe_prof._report import frames
from forksafe_prof._report.live import places
from forksafe_prof._report.live.places import StackData, functions_of, is_joining, locate
from forksafe_prof._report.live.verdict import MAY_WAIT, judge
from forksafe_prof._report.live.worlds import find_worlds

_LARGEST_WORLD = 1 << 20  # a launcher's variable may hold any number


def describe_worlds(workers: list[StackData]) -> list[StackData]:
    children: dict[tuple[str, int], list[StackData]] = {}
    for worker in workers:
        children.setdefault((worker["host"], worker["ppid"]), []).append(worker)
    return [_world(members, children) for members in find_worlds(workers)]


def _world(members: list[StackData], children: dict[tuple[str, int], list[StackData]]) -> StackData:
    size = members[0]["world_size"]
    numbers = range(min(size or members[-1]["rank"], _LARGEST_WORLD))
    unseen = sorted(set(numbers) - {member["rank"] for member in members})
    paths: dict[object, int] = {}
    ranks = [_rank(member, paths, children) for member in members]
    if any(rank["step"] for rank in ranks):  # then one that has ended no step is in its first
        ranks = [rank | {"step": rank["step"] or 0} if rank["answered"] else rank for rank in ranks]
    _tell_callers_apart(ranks)
    # One that was stopped before it met the daemon has never said which rank it is.
    parents = dict.fromkeys((member["host"], member["ppid"]) for member in members) if unseen else {}
    siblings = [worker for parent in parents for worker in children[parent]]
    world = {
        "jobs": list(dict.fromkeys(member["job"] for member in members)),
        "world_size": size,
        "backend": next((member["backend"] for member in members if member["backend"]), ""),
        "ranks": ranks,
        "unseen": unseen,
        "silent_siblings": [_process(w) for w in siblings if not w["answered"] and w["rank"] is None],
    }
    return world | {"verdict": judge(world)}


def _process(worker: StackData) -> StackData:
    return {name: worker[name] for name in ("host", "pid", "role", "answered", "reason")}


def _rank(
    worker: StackData, paths: dict[object, int], children: dict[tuple[str, int], list[StackData]]
) -> StackData:
    """`paths` numbers the places that the world's ranks stand at."""
    rank = _process(worker) | {name: worker[name] for name in ("rank", "step", "step_age_s", "second_look")}
    thread = _leading_thread(worker)
    place, later = locate(thread), worker["second_look"]
    has_stepped = bool(later) and later["step"] != worker["step"]
    return rank | {
        "tid": thread.get("tid"),
        "activity": place.activity,
        "call": place.call,
        "line": _own_line(thread),
        "place": paths.setdefault(place.path, len(paths)),
        "path": place.path,
        "stood_still": bool(later) and not has_stepped and not thread.get("moved", True),
        "slept": thread.get("slept", False),
        "loaders": _busy_loaders(worker, children) if place.activity == places.BATCH else [],
    }


def _leading_thread(worker: StackData) -> StackData:
    """The thread that may be waiting for the other ranks, or else the first that runs the user's code."""
    threads = sorted(worker["threads"], key=lambda thread: thread["tid"] != worker["pid"])
    if not worker["answered"] or not threads:
        return {"frames": [], "own_at": None}
    waiting = (thread for thread in threads if locate(thread).activity in MAY_WAIT)
    working = (thread for thread in threads if thread["own_at"] is not None and not is_joining(thread))
    return next(itertools.chain(waiting, working, threads))


def _own_line(stack: StackData) -> StackData | None:
    if (at := stack["own_at"]) is None:
        return None
    text = next((source["text"] for source in stack["sources"] if source["at"] == at), None)
    return {**stack["frames"][at], "text": text}


def _busy_loaders(rank: StackData, children: dict[tuple[str, int], list[StackData]]) -> list[StackData]:
    """Its workers that are making a batch, or are silent. A forkserver's are its grandchildren."""
    own = children.get((rank["host"], rank["pid"]), [])
    found = []
    for worker in own + [each for child in own for each in children.get((child["host"], child["pid"]), [])]:
        if not worker["answered"]:
            found.append(_process(worker) | {"line": None})
        for thread in worker["threads"]:
            if any(function.marks() & frames.PRODUCE_BATCH for function in functions_of(thread["frames"])):
                found.append(_process(worker) | {"line": _own_line(thread)})
    return found


def _tell_callers_apart(ranks: list[StackData]) -> None:
    """Ranks at one line of a helper may have come there by different ways, and so be in different calls.

    Replaces each `path` by `through`: the frame at which it parts from those that end alike, if any do.
    """
    alike: dict[str, list[StackData]] = {}
    for rank in ranks:
        line = rank["line"] or {}
        alike.setdefault(repr((rank["call"], line.get("name"), line.get("line"))), []).append(rank)
    for members in alike.values():
        paths = [rank.pop("path") for rank in members]
        levels = enumerate(zip(*paths, strict=False))
        at = next((at for at, functions in levels if len(set(functions)) > 1), None)
        for rank, path in zip(members, paths, strict=True):
            rank["through"] = None if at is None else path[at]._asdict()
