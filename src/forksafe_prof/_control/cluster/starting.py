"""Agrees on a start that every host can still make: a moment, and with --steps a step number."""

from math import ceil
from typing import NamedTuple

from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._control.cluster.fleet import Host

_LEAST_LEAD_NS = 500 * MS_NS
_JOINING_NS = 250 * MS_NS  # how long after the start workers may take to join
_SPEED_UP = 1.5  # a job may step this much faster than while it was watched
_STALL_NS = 500 * MS_NS  # the hosts of one job may be this far apart in their steps


class Pace(NamedTuple):
    """How far a host's stepping processes had come."""

    lowest: int
    highest: int
    per_second: float
    seen_ns: int  # on our clock


def lead_ns(hosts: list[Host], survey_ns: int) -> int:
    """How far ahead to set the start, so that every host hears of it in time.

    `survey_ns` is how long the slowest host takes to find its workers, which it must do once more.
    """
    round_trip_ns = max(host.clock[-1].high_ns - host.clock[-1].low_ns for host in hosts)
    return _LEAST_LEAD_NS + 2 * round_trip_ns + 2 * survey_ns + len(hosts) * MS_NS


def first_step(paces: list[Pace], start_ns: int) -> int | None:
    """The first step number that no process will have passed at `start_ns`.

    None if their numbers are far apart, as when they belong to different jobs. Those behind would then take
    too long to reach it.
    """

    def steps_until_start(pace: Pace, per_second: float) -> int:
        # Add two: the step under way, and one that may begin just before the start however slow the job is.
        return 2 + ceil(_SPEED_UP * per_second * (start_ns + _JOINING_NS - pace.seen_ns) / SECOND_NS)

    fastest = max(pace.per_second for pace in paces)
    first = max(pace.highest + steps_until_start(pace, fastest) for pace in paces)
    highest, latest_ns = max(pace.highest for pace in paces), max(pace.seen_ns for pace in paces)

    def gets_there_soon(pace: Pace) -> bool:
        # A host whose numbers are level with the highest is in the same job. If it seemed slow, that is
        # because it stalled while we watched.
        is_level = highest - pace.lowest <= 2 + fastest * (latest_ns - pace.seen_ns + _STALL_NS) / SECOND_NS
        return is_level or first - pace.lowest <= 3 * steps_until_start(pace, pace.per_second)

    return first if all(map(gets_there_soon, paces)) else None
