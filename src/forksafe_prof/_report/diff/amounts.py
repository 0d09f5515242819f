"""A sum of time, and how far chance may have moved it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from forksafe_prof._report.diff.runs import Windows

Key = TypeVar("Key", bound=Hashable)


@dataclass(slots=True)
class Amount:
    ns: float = 0
    cpu_ns: float = 0  # the part that a slower machine stretches
    variance: float = 0  # of `ns`

    def add(self, other: "Amount", scale: float = 1) -> None:
        self.ns += other.ns * scale
        self.cpu_ns += other.cpu_ns * scale
        self.variance += other.variance * scale**2


class Tally(Generic[Key]):
    """Sums the time of one process by key, window by window."""

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self._sums: defaultdict[Key, Amount] = defaultdict(Amount)
        self._counts: Counter[Key] = Counter()  # of the windows that had it
        self._squares: defaultdict[Key, float] = defaultdict(float)  # of its time in each of those
        self._open: dict[Key, tuple[int, float]] = {}  # its latest window, and its time there so far

    def add(self, key: Key, index: int, ns: float, cpu_ns: float) -> None:
        amount = self._sums[key]
        amount.ns += ns
        amount.cpu_ns += cpu_ns
        latest, so_far_ns = self._open.get(key, (None, 0.0))
        if latest != index:
            self._counts[key] += 1
            so_far_ns = 0
        self._squares[key] += ns * (ns + 2 * so_far_ns)
        self._open[key] = index, so_far_ns + ns

    def add_rows(self, rows: Iterable[tuple[int, int, Key]]) -> "Tally[Key]":
        for start_ns, end_ns, key in rows:
            for index, ns in self._windows.clip(start_ns, end_ns):
                self.add(key, index, ns, ns)
        return self

    def amounts(self) -> dict[Key, Amount]:
        """The spread is among the windows that have the key, so an evaluation now and then is no noise.

        But a capture that began a little later could have held one such evaluation more, or one fewer.
        """
        for key, amount in self._sums.items() if self._windows.repeats else ():
            count = self._counts[key]
            spread = max(self._squares[key] - amount.ns**2 / count, 0) * count / max(count - 1, 1)
            amount.variance = spread + (amount.ns / count / 2) ** 2 * (count < len(self._windows.stretches))
        return self._sums


def per_unit(parts: Iterable[tuple[Windows, dict[Key, Amount]]]) -> dict[Key, Amount]:
    """From the sums of a role's processes to its time in one step, run or second."""
    parts = list(parts)
    units = sum({windows.owner: windows.units for windows, _ in parts}.values())
    found: defaultdict[Key, Amount] = defaultdict(Amount)
    for _, amounts in parts:
        for key, amount in amounts.items():
            found[key].add(amount, 1 / units)
    return dict(found)
