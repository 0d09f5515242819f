"""Who holds the lock that a thread waits for. No sample says so, and it is told from where the others are."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import NamedTuple

from forksafe_prof._report.frames import Function
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.moments import Moment, State
from forksafe_prof._report.stacks import Stack

_LEAST_CONTRAST = 0.3
_MOST_PLACES = 8
_MOST_LOOKED_AT = 32

_Name = tuple[str, str]  # a function and its file


class Holder(NamedTuple):
    state: State
    line: Function  # its current line in the function that took the lock


def is_acquire(function: Function) -> bool:
    return function.short_name in ("acquire", "__enter__", "_acquireLock")


@lru_cache(maxsize=4096)
def place_of(lines: Stack) -> Function:
    """The line that takes the lock, outside any wrapper. Its holder is further on in the same function."""
    stack = lines
    while stack.parent and (
        is_acquire(stack.function)
        or stack.parent.function.is_in("contextlib.py")
        or _is_inside_acquire(stack)
    ):
        stack = stack.parent
    return stack.function


def _is_inside_acquire(stack: Stack) -> bool:
    while stack.parent and not stack.function.is_own_code():
        if is_acquire(stack.function):
            return True
        stack = stack.parent
    return False


@lru_cache(maxsize=4096)
def _lines_of(stack: Stack) -> dict[_Name, Function]:
    return {line[:2]: line for line in stack.functions()}


def _own_lines(state: State) -> Iterator[Function]:
    return (line for line in _lines_of(state.lines).values() if line.is_own_code())


def _may_hold(state: State, waiter: State) -> bool:
    process, other = waiter.member.process, state.member.process
    if state is waiter or not (other is process if waiter.waits_privately else other.host == process.host):
        return False
    is_same_lock = state.lines is waiter.lines or state.subject == waiter.subject
    return not (state.activity is Activity.LOCK and is_same_lock)


class Positions:
    """Where each thread is at one moment, by function."""

    def __init__(self, moment: Moment) -> None:
        self.moment = moment
        self.free = [state for state in moment.all_states() if state.activity is not Activity.LOCK]
        self._inside: dict[tuple[_Name, bool], list[Holder]] = {}
        for state in moment.all_states():
            for name, line in _lines_of(state.lines).items():
                key = name, state.activity is Activity.LOCK
                self._inside.setdefault(key, []).append(Holder(state, line))
        for found in self._inside.values():
            found.sort(key=_line_number)

    def past(self, waiter: State, places: Collection[Function]) -> Holder | None:
        """The thread that is nearest past any of these lines.

        One that is on such a line may only be waking, and one that waits for a lock may not have this one
        yet. They come last.
        """
        for is_waiting, least in ((False, 1), (False, 0), (True, 1)):
            nearest = []
            for place in places:
                inside = self._inside.get((place[:2], is_waiting), [])
                first = bisect_left(inside, place.line + least, key=_line_number)
                later = (inside[index] for index in range(first, min(first + _MOST_LOOKED_AT, len(inside))))
                if found := next((holder for holder in later if _may_hold(holder.state, waiter)), None):
                    nearest.append((found.line.line - place.line, found))
            if nearest:
                return min(nearest, key=itemgetter(0))[1]
        return None


def _line_number(holder: Holder) -> int:
    return holder.line.line


class Locks:
    def __init__(self, moments: list[Moment]) -> None:
        self._moments = moments
        self._waits: dict[Stack, dict[Moment, State]] = {}
        self._places: dict[str, dict[Function, None]] = {}  # by the lock
        self._usual: dict[Stack, dict[Function, float]] = {}
        self._positions: Positions | None = None
        for moment in moments:
            for state in moment.all_states():
                if state.activity is Activity.LOCK:
                    self._waits.setdefault(state.lines, {})[moment] = state
                    if len(places := self._places.setdefault(state.subject, {})) < _MOST_PLACES:
                        places[place_of(state.lines)] = None

    def holder(self, moment: Moment, waiter: State) -> Holder | None:
        if not self._positions or self._positions.moment is not moment:
            self._positions = Positions(moment)
        found = self._positions.past(waiter, [place_of(waiter.lines)])
        found = found or self._positions.past(waiter, self._places[waiter.subject])
        # Without an end to the wait, nothing shows whose leaving would have ended it.
        if found or waiter.is_last:
            return found
        contrasts = self._contrasts(waiter.lines)
        candidates = (
            (round(contrasts[line], 1), depth, Holder(state, line))
            for state in self._positions.free
            if _may_hold(state, waiter)
            for depth, line in enumerate(_own_lines(state))
            if line in contrasts
        )
        return max(candidates, key=lambda found: found[:2], default=(0, 0, None))[2]

    @cached_property
    def _lines_at(self) -> dict[Moment, set[Function]]:
        """Of the threads that wait for no lock."""
        return {
            moment: {
                line
                for state in moment.all_states()
                if state.activity is not Activity.LOCK
                for line in _own_lines(state)
            }
            for moment in self._moments
        }

    @cached_property
    def _seen(self) -> Counter[Function]:
        return Counter(line for lines in self._lines_at.values() for line in lines)

    def _contrasts(self, site: Stack) -> dict[Function, float]:
        """For a holder that is never seen to wait: the lines that run while others wait, and only then."""
        if site not in self._usual:
            waits = self._waits[site]
            during = Counter(line for moment in waits for line in self._lines_at[moment])
            rest = max(len(self._moments) - len(waits), 1)
            contrasts = {line: n / len(waits) - (self._seen[line] - n) / rest for line, n in during.items()}
            self._usual[site] = {line: it for line, it in contrasts.items() if it >= _LEAST_CONTRAST}
        return self._usual[site]
