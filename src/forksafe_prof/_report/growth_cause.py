"""Which of the user's code ran while memory grew.

To share out the growth by time would blame whatever takes longest: a function that allocates for a moment in
each round of a loop is missed by most samples. But when a sample does find it, memory is growing just then.
So the cause is the code whose share of the CPU time correlates with the rate of growth.
"""

import heapq
import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import frames
from forksafe_prof._report.frames import Function
from forksafe_prof._report.growth import Growth
from forksafe_prof._report.model import Job, Thread
from forksafe_prof._report.stacks import Stack

_LEAST_SCORE = 2.0  # in standard deviations of what chance gives
_LEAST_NS_PER_BYTE = 0.1  # it takes the kernel at least this long to clear or copy pages
_SAMPLE_PERIOD_NS = 10 * MS_NS
_MOST_LOOKS_IN_A_ROW = 100

_Place = tuple[Stack, Stack]  # by functions, and by lines
_Step = tuple[float, Counter[_Place]]  # between two readings: the rate of growth, and the CPU time by place


class GrowthCause(NamedTuple):
    function: Function | None
    line: Function | None
    # If the trace cannot tell which of several functions it is: those. `function` then calls them all.
    suspects: list[Function]


def cause_of(growths: list[Growth], job: Job) -> GrowthCause:
    growths = [part for part in map(_finely_sampled, growths) if part]
    users_frames = cache(lambda stack: [each for each in stack.functions() if each.is_own_code()])
    stacks: set[Stack] = set()

    def steps() -> Iterator[_Step]:
        return (step for growth in growths for step in _steps(growth, job))

    def function_at(place: _Place) -> Function | None:
        stacks.add(place[0])
        return next(reversed(users_frames(place[0])), None)

    least_ns = _LEAST_NS_PER_BYTE * sum(growth.size for growth in growths)
    suspects = _suspects(steps(), function_at, least_ns)
    if len(suspects) != 1:
        chains = [chain for chain in map(users_frames, stacks) if chain and chain[-1] in suspects]
        common = [each for each in min(chains, default=[]) if all(each in chain for chain in chains)]
        return GrowthCause(common[-1] if common else None, None, suspects)

    def line_at(place: _Place) -> Function | None:
        line: Function | None = next(reversed(users_frames(place[1])), None)
        return line if line and line.line and function_at(place) == suspects[0] else None

    return GrowthCause(suspects[0], next(iter(_suspects(steps(), line_at, least_ns)), None), [])


def _finely_sampled(growth: Growth) -> Growth | None:
    coarse = growth.process.blurred
    if not coarse or coarse.end_ns <= growth.start_ns:
        return growth
    size = growth.course.at(growth.end_ns) - growth.course.at(coarse.end_ns)
    return replace(growth, start_ns=coarse.end_ns, size=size) if size > 0 else None


def _suspects(
    steps: Iterable[_Step], key_of: Callable[[_Place], Function | None], least_ns: float
) -> list[Function]:
    """The one that stands out, or else all that could have done it, the longest first."""
    cpu_ns, scores = _correlate(steps, key_of)
    # By chance, the samples can find the culprit for less time than it must have taken.
    able = [key for key, ns in cpu_ns.most_common() if ns >= least_ns or scores[key] >= 2 * _LEAST_SCORE]
    if not able:
        return []
    best = max(able, key=scores.__getitem__)
    if scores[best] >= _LEAST_SCORE + math.log(len(able) / 2) / 2:  # among many, chance gives one more
        return [best]
    return [key for key in able if scores[key] > -_LEAST_SCORE] or able


def _correlate(
    steps: Iterable[_Step], key_of: Callable[[_Place], Function | None]
) -> tuple[Counter[Function], dict[Function, float]]:
    """Each key's CPU time, and its correlation times the root of the number of steps.

    A step weighs as much as its CPU time, since nothing grows while nothing runs.
    """
    cpu_ns: Counter[Function] = Counter()
    by_share: defaultdict[Function, float] = defaultdict(float)
    by_rate: defaultdict[Function, float] = defaultdict(float)
    count = all_ns = 0
    all_by_rate = all_by_rate_squared = 0.0
    for rate, places in steps:
        step_ns = places.total()
        by_key: Counter[Function] = Counter()
        for place, ns in places.items():
            if key := key_of(place):
                by_key[key] += ns
        for key, ns in by_key.items():
            cpu_ns[key] += ns
            by_share[key] += ns * ns / step_ns
            by_rate[key] += ns * rate
        count, all_ns = count + 1, all_ns + step_ns
        all_by_rate += step_ns * rate
        all_by_rate_squared += step_ns * rate * rate

    def score(key: Function) -> float:
        spread_of_share = by_share[key] - cpu_ns[key] ** 2 / all_ns
        spread_of_rate = all_by_rate_squared - all_by_rate**2 / all_ns
        if spread_of_share <= 1e-6 * by_share[key] or spread_of_rate <= 1e-6 * all_by_rate_squared:
            return 0  # one of the two never varies
        together = by_rate[key] - cpu_ns[key] * all_by_rate / all_ns
        return together * math.sqrt(count / spread_of_share / spread_of_rate)

    return cpu_ns, {key: score(key) for key in cpu_ns}


def _steps(growth: Growth, job: Job) -> Iterator[_Step]:
    times, sizes = growth.course.times, growth.course.sizes
    looks = heapq.merge(*(_looks(thread, job) for thread in growth.process.threads), key=itemgetter(0))
    within = (look for look in looks if growth.start_ns < look[0] <= growth.end_ns)
    for after, found in groupby(within, key=lambda look: bisect_left(times, look[0])):
        places: Counter[_Place] = Counter()
        for _, place, cpu_ns in found:
            places[place] += cpu_ns
        if 0 < after < len(times):
            yield (sizes[after] - sizes[after - 1]) / (times[after] - times[after - 1]), places


def _looks(thread: Thread, job: Job) -> Iterator[tuple[int, _Place, int]]:
    """About when the sampler saw it at work, where, and the CPU time that this stands for.

    A sample stands for the time since the one before, so it was taken at the end of its stretch.
    """
    for row in thread.states or thread.segments:
        start, end, stack, cpu_ns = row[:4]
        lines, native_ns = row[4:6] if thread.states else (0, 0)
        count = min(max(round((end - start) / _SAMPLE_PERIOD_NS), 1), _MOST_LOOKS_IN_A_ROW)
        place = job.stacks.all[stack], job.line_stacks.all[lines]
        if (each_ns := (cpu_ns + native_ns) // count) and not place[0].marks & frames.IMPORT:
            for number in range(1, count + 1):
                yield start + (end - start) * number // count, place, each_ns
