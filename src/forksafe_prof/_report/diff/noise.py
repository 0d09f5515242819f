"""Which differences between two runs are more than chance.

Three things move a function's time with no change to the program: sampling, the machine's speed, which moves
all of a role's functions alike, and the function's own luck, as with its place in memory.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

from forksafe_prof._report.diff.amounts import Amount, Key

# Each is the standard deviation of the difference between two runs, as a share of the time.
MACHINE, LUCK = 0.02, 0.015
BUSY_MACHINE, BUSY_LUCK = 0.01, 0.015  # more, if other work took all of the cores' time
WALL_CLOCK = 0.06  # for either, where queueing for a core cannot be taken out
KERNEL = 0.02  # for either; the CPU's load does not stretch a kernel
THROUGHPUT = 0.5  # in place of the machine's: a timed capture holds an unknown amount of work
START_UP = 0.2  # imports depend on what the disk's cache holds

DEVIATIONS = 3  # a difference of this many standard deviations is a change
_FALSE_ALARMS = 0.05  # the chance of naming one of a role's functions when none changed
_LEAST_PARTS = 3
LEAST_RATIO = 0.08  # of its own time; a core's clock can drift this far
_UNSURE = 0.7  # of the deviations that a change needs


class Noise(NamedTuple):
    machine: float
    luck: float
    least_ns: float  # smaller changes do not matter, however sure they are


@dataclass
class Pair:
    before: Amount
    after: Amount

    @property
    def change_ns(self) -> float:
        return self.after.ns - self.before.ns

    @property
    def sampling_variance(self) -> float:
        return self.before.variance + self.after.variance

    @property
    def cpu_ns(self) -> float:
        """What both runs have, so that a function which is new is not its own noise."""
        return min(self.before.cpu_ns, self.after.cpu_ns)

    def luck_variance(self, noise: Noise) -> float:
        return (noise.luck * min(self.before.ns, self.after.ns)) ** 2

    def matters(self, noise: Noise) -> bool:
        return abs(self.change_ns) > max(noise.least_ns, LEAST_RATIO * min(self.before.ns, self.after.ns))

    def stands_out(self, noise: Noise) -> bool:
        """Judged alone, with nothing to tell the machine's speed by."""
        variance = self.sampling_variance + self.luck_variance(noise) + (noise.machine * self.cpu_ns) ** 2
        return self.matters(noise) and self.change_ns**2 > DEVIATIONS**2 * variance


def paired(before: dict[Key, Amount], after: dict[Key, Amount]) -> dict[Key, Pair]:
    return {key: Pair(before.get(key, Amount()), after.get(key, Amount())) for key in before | after}


class Whole(NamedTuple):
    """Sums over the parts of a role's time."""

    change_ns: float
    cpu_ns: float
    luck_variance: float

    @classmethod
    def of(cls, pairs: list[Pair], noise: Noise) -> "Whole":
        change_ns, cpu_ns = sum(pair.change_ns for pair in pairs), sum(pair.cpu_ns for pair in pairs)
        return cls(change_ns, cpu_ns, sum(pair.luck_variance(noise) for pair in pairs))

    def without(self, pair: Pair, noise: Noise) -> "Whole":
        luck_variance = max(self.luck_variance - pair.luck_variance(noise), 0)
        return Whole(self.change_ns - pair.change_ns, max(self.cpu_ns - pair.cpu_ns, 0), luck_variance)


def changed(pairs: dict[Key, Pair], noise: Noise) -> tuple[list[Key], list[Key]]:
    """Of parts that add up to a role's time: those that changed beside the rest, and one that may have."""
    sizable = [key for key, pair in pairs.items() if max(pair.before.ns, pair.after.ns) > noise.least_ns]
    # The more parts there are, the likelier it is that one of them strays far.
    least = -NormalDist().inv_cdf(_FALSE_ALARMS / 2 / max(len(sizable), _LEAST_PARTS))
    candidates = [key for key in sizable if pairs[key].matters(noise)]
    found: list[Key] = []
    whole, blurred = Whole.of(list(pairs.values()), noise), 0.0
    while candidates:
        scores = {key: _deviations(pairs[key], whole, noise, blurred) for key in candidates}
        surest = max(scores, key=scores.__getitem__)
        if scores[surest] < least:
            return found, [surest] if scores[surest] > _UNSURE * least else []
        found.append(surest)
        candidates.remove(surest)
        whole, blurred = whole.without(pairs[surest], noise), blurred + pairs[surest].sampling_variance
    return found, []


def _deviations(pair: Pair, whole: Whole, noise: Noise, blurred: float = 0) -> float:
    """How far a part of `whole` changed beyond what the rest predicts, in standard deviations.

    If the rest grew too, the machine was slower. If the rest shrank by as much, samples only fell otherwise:
    the whole comes from clocks, so what sampling gives to one part it takes from the others. `blurred` is the
    sampling variance that the whole has gained as parts were taken out of it.
    """
    rest, sampling = whole.without(pair, noise), pair.sampling_variance
    rest_variance = sampling + blurred + rest.luck_variance
    # A machine can be far slower than usual. Believe that, as far as the rest shows it.
    shown = max(rest.change_ns**2 - rest_variance, 0) / (max(rest.cpu_ns, whole.cpu_ns / 4) ** 2 + 1)
    is_alike = rest.change_ns * pair.change_ns > 0
    machine = max(noise.machine**2, min(shown, 1) * is_alike)
    covariance = machine * pair.cpu_ns * rest.cpu_ns - sampling * min(rest.cpu_ns**2 / (sampling + 1), 1)
    slope = covariance / (machine * rest.cpu_ns**2 + rest_variance + 1)
    variance = machine * pair.cpu_ns**2 + sampling + pair.luck_variance(noise) - slope * covariance
    beyond_ns = math.copysign(1, pair.change_ns) * (pair.change_ns - slope * rest.change_ns)
    # The rest may have changed for reasons of its own, so it can add only so much to the evidence.
    alone = abs(pair.change_ns) / math.sqrt(sampling + 1)
    return min(beyond_ns / math.sqrt(max(variance, 1)), 2 * alone)
