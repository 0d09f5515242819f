"""One thread's coarse samples, and the folding of threads that came and went."""

import re
from collections.abc import Iterator
from itertools import count

from forksafe_prof._base.units import NEVER_NS
from forksafe_prof._spool import layout
from forksafe_prof._thinning import totals
from forksafe_prof._thinning.moments import Cells

# The fields of `bodies.STATE`: since, subject, node, native and running share, wait, kind, flags, tasks.
State = tuple[int, ...]
NODE, WAIT, FLAGS = 2, 5, 7

FIRST_FOLDED_TID = 5_000_000  # above the kernel's ids, and below those that an export makes up
_MOST_ENDED = 100
_MOST_ROLES = 50
_NUMBERED = re.compile(r"[0-9a-f]*[0-9][0-9a-f]*\b")


def role_of(name: str) -> str:
    return _NUMBERED.sub("*", name)


def with_flags(state: State, flags: int) -> State:
    return (*state[:FLAGS], flags, *state[FLAGS + 1 :])


def _is_same(one: State, other: State) -> bool:
    differing_flags = (one[FLAGS] ^ other[FLAGS]) & ~layout.HAS_WOKEN
    return one[1:FLAGS] == other[1:FLAGS] and one[FLAGS + 1] == other[FLAGS + 1] and not differing_flags


def _is_blocked(state: State) -> bool:
    return state[WAIT] > layout.WAIT_FOR_GIL


class CoarseThread:
    __slots__ = (
        "current",
        "folded",
        "is_named_by_kernel",
        "moment_ns",
        "name",
        "runs",
        "since_ns",
        "still_ns",
        "totals",
    )

    def __init__(self) -> None:
        self.name = ""
        self.is_named_by_kernel = True
        self.folded = 0  # how many threads it stands for, if it is a shared row
        self.totals: totals.Totals = {}
        self.runs: list[tuple[int, int, State]] = []  # of whole cells: the start, the end, and their state
        self.current: State | None = None  # with the sampler's number for its node
        self.since_ns = 0
        self.moment_ns = 0  # the first one that no state has reached
        self.still_ns = 0  # the state of the last run is known to have held until then without a break

    def take(self, since_ns: int, until_ns: int, state: State, cells: Cells) -> None:
        """A stretch of time in one state. It need be given only if it reaches `moment_ns` or `still_ns`."""
        runs = self.runs
        is_like_last = bool(runs) and _is_same(runs[-1][2], state)
        goes_on = is_like_last and since_ns == self.still_ns and not state[FLAGS] & layout.HAS_WOKEN
        start_ns = cells.next_from(since_ns)[1]
        self.moment_ns, end_ns = cells.next_from(until_ns)
        if goes_on:
            runs[-1] = runs[-1][0], end_ns, runs[-1][2]
        elif start_ns == end_ns:
            return
        else:
            # Or a thread that works between two moments would look as still as one that hangs.
            if is_like_last and _is_blocked(state):
                state = with_flags(state, state[FLAGS] | layout.HAS_WOKEN)
            runs.append((start_ns, end_ns, state))
        self.still_ns = until_ns

    def coarsen(self, cells: Cells) -> None:
        runs, self.runs, still_ns = self.runs, [], self.still_ns
        self.moment_ns = self.still_ns = 0
        for start_ns, end_ns, state in runs[:-1]:
            self.take(start_ns, end_ns, state, cells)
        if runs:
            self.take(runs[-1][0], still_ns, runs[-1][2], cells)

    def resumed(self, state: State, until_ns: int) -> State:
        """Its present state, as the first one after the coarse stretch."""
        has_just_woken = state[0] >= until_ns and state[FLAGS] & layout.HAS_WOKEN != 0
        has_woken = has_just_woken or (self.still_ns != until_ns and _is_blocked(state))
        flags = state[FLAGS] & ~layout.HAS_WOKEN | layout.HAS_WOKEN * has_woken
        return (until_ns, *with_flags(state, flags)[1:])

    def states(self, since_ns: int, until_ns: int, cells: Cells) -> Iterator[State]:
        """A part of a cell at either end, whose moment lies outside the stretch, goes to its neighbour."""
        first_ns, last_ns = cells.next_from(since_ns)[1], cells.next_from(until_ns)[1]
        ended_ns = NEVER_NS
        for start_ns, end_ns, state in self.runs:
            if ended_ns < start_ns:
                yield _end(ended_ns)
            yield (since_ns if start_ns <= first_ns else start_ns, *state[1:])
            ended_ns = end_ns
        if self.runs:
            yield _end(until_ns if ended_ns >= last_ns else ended_ns)


def _end(time_ns: int) -> State:
    return time_ns, 0, 0, 0, 0, 0, 0, layout.HAS_ENDED, 0


def fold_ended(threads: dict[int, CoarseThread], main_tid: int, latest_ns: int) -> None:
    """Once many have ended, those of one role share as few rows as can hold them without overlap."""
    # A thread is named just before its first state, and all are without one when the sampler begins anew.
    unsampled = [tid for tid, thread in threads.items() if not thread.current and not thread.totals]
    for tid in unsampled[:-_MOST_ENDED]:
        del threads[tid]
    ended = [
        tid
        for tid, thread in threads.items()
        if thread.totals and not thread.current and thread.since_ns < latest_ns and tid != main_tid
    ]
    if len(ended) <= _MOST_ENDED:
        return
    by_role: dict[str, list[int]] = {}
    for tid in ended:
        by_role.setdefault(role_of(threads[tid].name), []).append(tid)
    for role in sorted(by_role, key=lambda role: -len(by_role[role]))[_MOST_ROLES:]:
        others = by_role.pop(role)
        by_role.setdefault("other threads", []).extend(others)
    groups = {role: [threads.pop(tid) for tid in tids] for role, tids in by_role.items() if len(tids) > 1}
    unused = (tid for tid in count(FIRST_FOLDED_TID) if tid not in threads)
    for role, group in groups.items():
        rows: list[CoarseThread] = []
        # A row from an earlier round comes first, since it began earlier.
        for thread in sorted(group, key=lambda thread: thread.runs[0][0] if thread.runs else NEVER_NS):
            start_ns = thread.runs[0][0] if thread.runs else NEVER_NS
            thread.folded = thread.folded or 1
            if row := next((row for row in rows if not row.runs or row.runs[-1][1] <= start_ns), None):
                row.folded += thread.folded
                row.runs += thread.runs
                row.still_ns = max(row.still_ns, thread.still_ns)
                totals.add(row.totals, thread.totals.items())
            else:
                thread.name = role
                rows.append(thread)
        threads.update(zip(unused, rows, strict=False))
