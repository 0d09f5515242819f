"""How far sampling may have moved a function's time, from the way in which the samples fell."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import model
from forksafe_prof._report.diff.amounts import Key
from forksafe_prof._report.model import Process

_USUAL_PERIOD_NS = 10 * MS_NS
_LEAST_ROWS, _MOST_ROWS = 30, 10_000  # to tell the period from
# The variance that a visit adds, in squared periods: if only its two ends are unsure, and if each look is.
_LONG_CALL, _SHORT_CALLS = 0.25, 1.1
_LEAST_CYCLES = 8


def sample_period_ns(processes: list[Process]) -> float:
    """A trace does not give its rate. But its shortest stretches are single looks, of 0.5 to 1.5 periods."""
    threads = ((p, thread) for p in processes if p.source == model.SAMPLES for thread in p.threads)
    rows = (row for process, thread in threads for row in islice(process.fine_rows(thread), _MOST_ROWS))
    lengths: list[int] = sorted(row[1] - row[0] for row in islice(rows, 10 * _MOST_ROWS))
    if len(lengths) < _LEAST_ROWS:
        return _USUAL_PERIOD_NS
    return min(1.6 * lengths[len(lengths) // 10], 4 * lengths[len(lengths) // 100])


@dataclass(slots=True)
class _Cycles:
    """A cycle is the gap before a visit, and that visit."""

    count: int = 0
    inside_ns: float = 0
    left_ns: float = 0  # the thread's time when it last left
    gap_ns: float = 0  # of the latest cycle
    visit_ns: float = 0
    gap_squares: float = 0  # sums over the cycles
    visit_squares: float = 0
    products: float = 0


class Visits(Generic[Key]):
    """One thread's runs of samples in each function. Sampling errs only where one begins or ends."""

    def __init__(self) -> None:
        self._cycles: dict[Key, _Cycles] = {}
        self._now_ns = 0.0
        self._inside: tuple[Key, ...] = ()

    def add(self, keys: tuple[Key, ...], ns: float) -> None:
        for key in keys:
            it = self._cycles.get(key) or self._cycles.setdefault(key, _Cycles())
            if key not in self._inside:
                it.gap_ns, it.visit_ns = self._now_ns - it.left_ns, 0
                it.count += 1
                it.gap_squares += it.gap_ns**2
            it.visit_squares += ns * (ns + 2 * it.visit_ns)
            it.products += ns * it.gap_ns
            it.visit_ns += ns
            it.inside_ns += ns
            it.left_ns = self._now_ns + ns
        self._now_ns += ns
        self._inside = keys

    def variances(self, period_ns: float, longest_period_ns: float) -> Iterator[tuple[Key, float]]:
        """The spread of a function's share from cycle to cycle shows the error, in a loop of like tasks.

        Unlike tasks add a spread that both runs share. So it is held to what the sampler could have caused.
        """
        for key, it in self._cycles.items():
            share = it.inside_ns / max(it.left_ns, 1)
            spread = (1 - share) ** 2 * it.visit_squares + share**2 * it.gap_squares
            spread -= 2 * share * (1 - share) * it.products
            # It is 1 when each look is independent of the last, and grows with the visits and their gaps.
            looks = max(it.inside_ns * (1 - share) / it.count / longest_period_ns, 1)
            most = it.count * max(_SHORT_CALLS / looks**2, _LONG_CALL) * longest_period_ns**2
            least = it.count * _LONG_CALL * period_ns**2
            yield key, most if it.count < _LEAST_CYCLES else min(max(spread, least), most)
