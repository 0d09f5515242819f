"""The share of each function, line and state in all samples of a spool, and how far a report is from that."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from benchmarks.long_run.recording import State

# A key is a table, a place, "self" or "total", and "time", "running" or a wait.
Shares = Counter[tuple]


def true_shares(states: list[State], counts: np.ndarray) -> Shares:
    shares: Shares = Counter()
    for (frames, wait, running, _), share in zip(states, (counts / counts.sum()).tolist(), strict=True):
        # A forked child's stack begins where it does. The frames before that are its parent's.
        start = next((at for at, frame in enumerate(frames) if frame[0] == "BaseProcess._bootstrap"), 0)
        for table, column in (("function", 2), ("line", 3)):
            places = [(*frame[:2], frame[column]) for frame in frames[start:]]
            for place, kind in ((places[-1], "self"), *((place, "total") for place in set(places))):
                for state, part in (("time", 1), ("running", running), (wait, 1 - running)):
                    shares[table, place, kind, state] += share * part
    return shares


def _reported(role: dict) -> Iterator[tuple[tuple, float]]:
    for table, rows in (("function", role["by_self"] + role["by_total"]), ("line", role["by_line"])):
        for row in rows:
            for kind in ("self", "total"):
                times = row[kind]
                seconds = {"time": times["running_s"] + times["waiting_s"], "running": times["running_s"]}
                for state, time_s in (seconds | times["waits_s"]).items():
                    yield (
                        (table, (row["name"], row["file"], row["line"]), kind, state),
                        time_s / role["time_s"],
                    )


def worst_error(role: dict, truth: Shares) -> tuple[float, tuple]:
    """In points, and of what. A function that the report lacks has all of its self time wrong."""
    found = dict(_reported(role))
    wanted = {key for key in truth if key[0] == "function" and key[2] == "self"}
    return max((100 * abs(found.get(key, 0) - truth[key]), key) for key in found.keys() | wanted)
