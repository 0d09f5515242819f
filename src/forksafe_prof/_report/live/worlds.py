"""Which ranks belong together.

A job id does not tell. Each host's torchrun makes up its own, as does each rank that arms itself, and two
torchruns in one Slurm job share one. So ranks are joined by the best evidence that they have, and never in a
way that would give a world one rank twice.
"""

from collections.abc import Callable, Hashable

from forksafe_prof._report.live.places import StackData

_World = list[StackData]


def has_peers(worker: StackData) -> bool:
    return worker["rank"] is not None and worker["world_size"] != 1


def find_worlds(workers: list[StackData]) -> list[_World]:
    """Each in order of rank."""
    ranks = list(filter(has_peers, workers))
    # One that has only a launcher's variables, and whose child has joined a group, is a launcher itself.
    starters = {(rank["host"], rank["ppid"]) for rank in ranks if rank["backend"]}
    ranks = [rank for rank in ranks if rank["backend"] or (rank["host"], rank["pid"]) not in starters]
    pids = {(rank["host"], rank["pid"]) for rank in ranks}

    def family(rank: StackData) -> Hashable:
        """For a rank 0 that starts the others, as Lightning's does."""
        return rank["host"], rank["ppid" if (rank["host"], rank["ppid"]) in pids else "pid"]

    evidence: tuple[Callable[[StackData], Hashable], ...] = (
        family,
        lambda rank: (rank["host"], rank["ppid"], rank["master"]),
        lambda rank: rank["master"] or object(),
        lambda rank: rank["job"],
        lambda rank: None,
    )
    worlds = [[rank] for rank in ranks]
    for key in evidence:
        alike: dict[Hashable, list[_World]] = {}
        for world in worlds:
            is_whole = len(world) == world[0]["world_size"]
            alike.setdefault(object() if is_whole else (world[0]["world_size"], key(world[0])), []).append(
                world
            )
        worlds = [world for parts in alike.values() for world in _joined(parts)]
    return [sorted(world, key=lambda rank: rank["rank"]) for world in worlds]


def _joined(parts: list[_World]) -> list[_World]:
    ranks = [rank for part in parts for rank in part]
    # Only the port must agree: the master's own host may call itself localhost.
    ports = {rank["master"].rpartition(":")[2] for rank in ranks} - {""}
    return [ranks] if len({rank["rank"] for rank in ranks}) == len(ranks) and len(ports) <= 1 else parts
