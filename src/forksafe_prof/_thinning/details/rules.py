"""Which events of one name stay at a level of thinning.

Level 0 keeps all. Each level keeps a part of what the one below it keeps, and it makes no difference to that
part in how many rounds the events came.
"""

from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from forksafe_prof._spool.left_out import STEPS, Name

# Its length, its start, its bytes, its place among its writer's events, and one more fact: a counter's value,
# a step's number, or what the writer needs. There are millions, so they are plain tuples.
Event = tuple[int, int, int, int, Any]
LENGTH, START, SIZE, PLACE, FACT = map(itemgetter, range(5))

INSTANTS, COUNTERS = "cpu_instant_event", "counter"
LEVELS_TO_DOUBLE = 64  # the least length


class Rule(NamedTuple):
    keep: Callable[[list[Event], int], list[Event]]
    top_level: int


def least_length_ns(level: int) -> int:
    return int(2 ** (level / LEVELS_TO_DOUBLE)) if level else 0


def _longest(events: list[Event], level: int) -> list[Event]:
    least_ns = least_length_ns(level)
    return [event for event in events if event[0] >= least_ns]


def _one_in_each_cell(events: list[Event], level: int) -> list[Event]:
    """The first, and the last in each 2**level ns."""
    kept = list({event[1] >> level: event for event in events}.values())
    return kept if kept[0] is events[0] else [events[0], *kept]


def _outline(events: list[Event], level: int) -> list[Event]:
    """The first value; and the lowest, the highest and the last in each 2**level ns."""
    kept = {events[0][3]: events[0]}
    for _, group in groupby(events, lambda event: event[1] >> level):
        cell = list(group)
        for event in sorted((min(cell, key=FACT), max(cell, key=FACT), cell[-1]), key=PLACE):
            kept[event[3]] = event
    return list(kept.values())


def _one_in_each_block(events: list[Event], level: int) -> list[Event]:
    """One of each 2**level step numbers, and the same one in every process.

    Multiples would not do: programs log or evaluate at those, so they are not typical steps.
    """
    for bit in range(level):
        events = [event for event in events if event[4] >> bit & 1 == _coin(event[4] >> bit + 1, bit)]
    return events


def _coin(block: int, bit: int) -> int:
    mixed = (block << 6 | bit) * 0x9E3779B97F4A7C15 & 2**64 - 1
    return (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 >> 63 & 1


_BY_LENGTH = Rule(_longest, 64 * LEVELS_TO_DOUBLE)
_BY_NUMBER = Rule(_one_in_each_block, 64)
_BY_TIME = {INSTANTS: Rule(_one_in_each_cell, 64), COUNTERS: Rule(_outline, 64)}


def rule_of(name: Name) -> Rule:
    return _BY_NUMBER if name == STEPS else _BY_TIME.get(name[0], _BY_LENGTH)
