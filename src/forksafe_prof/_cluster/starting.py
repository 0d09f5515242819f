"""Agrees on a start that every host can still make: a moment, and with --steps a step number."""

from math import ceil
from typing import NamedTuple

from forksafe_prof._cluster.fleet import Host
from forksafe_prof._units import MS_NS, SECOND_NS

_LEAST_LEAD_NS = 500 * MS_NS
_JOINING_NS = 250 * MS_NS  # from the moment until workers have joined
_SPEED_UP = 1.5  # a job may step this much faster than while it was watched


class Pace(NamedTuple):
    """How far a host's stepping processes had come."""

    lowest: int
    highest: int
    per_second: float
    seen_ns: int  # on our clock


def lead_ns(hosts: list[Host], survey_ns: int) -> int:
    """`survey_ns` is how long the slowest host takes to find its workers, which it does once more."""
    round_trip_ns = max(host.clock[-1].high_ns - host.clock[-1].low_ns for host in hosts)
    return _LEAST_LEAD_NS + 2 * round_trip_ns + 2 * survey_ns + len(hosts) * MS_NS


def first_step(paces: list[Pace], start_ns: int) -> int | None:
    """None if the processes do not count alike, as when they belong to different jobs.

    Those behind would then take long to reach a number that all can make.
    """

    per_second = max(pace.per_second for pace in paces)  # a host may have stalled while it was watched

    def steps_until_start(pace: Pace) -> int:
        # The step under way, and one that may begin just too early however slow the job seemed.
        return 2 + ceil(_SPEED_UP * per_second * (start_ns + _JOINING_NS - pace.seen_ns) / SECOND_NS)

    first = max(pace.highest + steps_until_start(pace) for pace in paces)
    return first if all(first - pace.lowest <= 3 * steps_until_start(pace) for pace in paces) else None
