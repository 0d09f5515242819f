"""Shares a writer's room between the names of its events, and counts the events that do not fit."""

import re
from collections.abc import Iterable
from operator import add

from forksafe_prof._spool.left_out import OTHER, STEPS, Entry, LeftOut, Name
from forksafe_prof._thinning.details.rules import LENGTH, PLACE, SIZE, START, Event, rule_of

Groups = dict[Name, list[Event]]  # each in the order written

_LEAST_SHARES, MOST_SHARES = 8, 1000
_SMALLEST_SHARE = 1024  # bytes
_NUMBERED = re.compile(r"\d")


class Choice:
    """Sets `keep` at the places of the events that fit. The caller may set more, and then calls `count`."""

    def __init__(self, groups: Groups, left_out: LeftOut, room: int, keep: bytearray) -> None:
        self._groups = _pooled({name: events for name, events in groups.items() if events}, left_out, room)
        self._left_out = left_out
        self._keep = keep
        self._levels = {name: left_out.entries.get(name, Entry()).level for name in self._groups}
        kept = {
            name: rule_of(name).keep(events, self._levels[name]) if self._levels[name] else events
            for name, events in self._groups.items()
        }
        needs = {name: _size(events) for name, events in kept.items()}
        for name, share in _shares(needs, room).items():
            if needs[name] > share:
                self._levels[name], kept[name] = _raise_level(name, kept[name], self._levels[name], share)
            for place in map(PLACE, kept[name]):
                keep[place] = True

    def count(self) -> None:
        keep, left_out = self._keep, self._left_out
        for name, events in self._groups.items():
            if lost := [event for event in events if not keep[event[3]]]:
                starts_ns, lengths_ns = list(map(START, lost)), list(map(LENGTH, lost))
                stretch_ns = min(starts_ns), max(map(add, starts_ns, lengths_ns))
                left_out.count(name, len(lost), sum(lengths_ns), max(lengths_ns), *stretch_ns)
                left_out.entries[name].level = self._levels[name]


def _size(events: Iterable[Event]) -> int:
    return sum(map(SIZE, events))


def _pooled(groups: Groups, left_out: LeftOut, room: int) -> Groups:
    """Programs put numbers in names. Past a limit, the rest of a category have one share between them.

    A name with an entry is never among those, or it could lose events that are longer than its entry says.
    """
    most = min(max(room // _SMALLEST_SHARE, _LEAST_SHARES), MOST_SHARES)
    if len(groups) <= most:
        return groups
    unlisted = [name for name in groups if name not in left_out.entries and name != STEPS]
    unlisted.sort(key=lambda name: (bool(_NUMBERED.search(name[1])), -len(groups[name])))
    pools: Groups = {}
    for name in unlisted[most:]:
        pools.setdefault((name[0], OTHER), []).extend(groups.pop(name))
    for name, events in pools.items():
        groups[name] = sorted(groups.get(name, []) + events, key=PLACE)
    return groups


def _shares(needs: dict[Name, int], room: int) -> dict[Name, int]:
    """Max-min fair, but that steps may have half."""
    shares = {}
    others = sorted((name for name in needs if name != STEPS), key=needs.__getitem__)
    if STEPS in needs:
        shares[STEPS] = min(needs[STEPS], max(room // 2, room - sum(needs[name] for name in others)))
        room -= shares[STEPS]
    for index, name in enumerate(others):
        shares[name] = min(needs[name], room // (len(others) - index))
        room -= shares[name]
    return shares


def _raise_level(name: Name, events: list[Event], level: int, share: int) -> tuple[int, list[Event]]:
    """The lowest level at which they fit, and those that stay. At `level` they do not."""
    keep, enough = rule_of(name)
    while enough - level > 1:
        middle = (level + enough) // 2
        if _size(kept := keep(events, middle)) > share:
            level, events = middle, kept
        else:
            enough = middle
    return enough, keep(events, enough)
