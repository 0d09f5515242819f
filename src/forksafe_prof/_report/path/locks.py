"""Who holds the lock that a thread waits for. No sample says so, and it is told from where the others are."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from forksafe_prof._report.frames import Function
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.moments import Moment, State
from forksafe_prof._report.stacks import Stack

_LEAST_CONTRAST = 0.3
_MOST_PLACES = 20


class Holder(NamedTuple):
    state: State
    line: Function  # its current line in the function that took the lock


def is_acquire(function: Function) -> bool:
    return function.short_name in ("acquire", "__enter__", "_acquireLock")


def place_of(waiter: State) -> Function:
    """The line that takes the lock, outside any wrapper. Its holder is further on in the same function."""
    stack = waiter.lines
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


def _others(moment: Moment, waiter: State) -> Iterator[State]:
    """Those that could hold it."""
    process, is_private = waiter.member.process, waiter.subject.startswith("lock ")
    for state in moment.all_states():
        other = state.member.process
        if state is not waiter and (other is process if is_private else other.host == process.host):
            is_same_lock = state.lines is waiter.lines or state.subject == waiter.subject
            if not (state.activity is Activity.LOCK and is_same_lock):
                yield state


@lru_cache(maxsize=4096)
def _lines_of(stack: Stack) -> dict[tuple[str, str], Function]:
    return {line[:2]: line for line in stack.functions()}


def thread_inside(moment: Moment, waiter: State, places: Iterable[Function]) -> Holder | None:
    """The one that is nearest past any of these lines. One that is on such a line may only be waking."""
    best: tuple[tuple[bool, int], Holder] | None = None
    for state in _others(moment, waiter):
        lines = _lines_of(state.lines)
        for place in places:
            if (line := lines.get(place[:2])) and line.line >= place.line:
                if line.line == place.line and state.activity is Activity.LOCK:
                    continue
                distance = line.line == place.line, line.line - place.line
                if not best or distance < best[0]:
                    best = distance, Holder(state, line)
    return best[1] if best else None


class Locks:
    def __init__(self, moments: list[Moment]) -> None:
        self._moments = moments
        self._waits: dict[Stack, dict[Moment, State]] = {}
        self._places: dict[str, dict[Function, None]] = {}  # by the lock
        self._usual: dict[Stack, dict[Function, float]] = {}
        self._seen: Counter[Function] | None = None
        for moment in moments:
            for state in moment.all_states():
                if state.activity is Activity.LOCK:
                    self._waits.setdefault(state.lines, {})[moment] = state
                    if len(places := self._places.setdefault(state.subject, {})) < _MOST_PLACES:
                        places[place_of(state)] = None

    def holder(self, moment: Moment, waiter: State) -> Holder | None:
        found = thread_inside(moment, waiter, [place_of(waiter)])
        found = found or thread_inside(moment, waiter, self._places[waiter.subject])
        # Without an end to the wait, nothing shows whose leaving would have ended it.
        if found or waiter.end_ns >= _last_ns(waiter):
            return found
        contrasts = self._contrasts(waiter.lines)
        candidates = (
            (round(contrasts[line], 1), depth, Holder(state, line))
            for state in _others(moment, waiter)
            for depth, line in enumerate(_own_lines(state))
            if line in contrasts
        )
        return max(candidates, key=lambda found: found[:2], default=(0, 0, None))[2]

    def _contrasts(self, site: Stack) -> dict[Function, float]:
        """For a holder that is never seen to wait: the lines that run while others wait, and only then."""
        if site not in self._usual:
            if self._seen is None:
                self._seen = Counter(line for m in self._moments for line in _all_lines(m.all_states()))
            waits = self._waits[site]
            during = Counter(line for m, waiter in waits.items() for line in _all_lines(_others(m, waiter)))
            rest = max(len(self._moments) - len(waits), 1)
            contrasts = {line: n / len(waits) - (self._seen[line] - n) / rest for line, n in during.items()}
            self._usual[site] = {line: it for line, it in contrasts.items() if it >= _LEAST_CONTRAST}
        return self._usual[site]


def _last_ns(state: State) -> int:
    return state.member.end_ns - (state.end_ns - state.start_ns) // 20


def _own_lines(state: State) -> Iterator[Function]:
    return (line for line in _lines_of(state.lines).values() if line.is_own_code())


def _all_lines(states: Iterable[State]) -> set[Function]:
    return {line for state in states for line in _own_lines(state)}
