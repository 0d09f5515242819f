"""The moments at which coarse samples are taken.

Time is cut into cells of one period, and each cell has one moment. All threads of all hosts share it, so a
coarse sample still shows who waited while who worked. It lies at random in its cell, so that no loop keeps
time with it. And a cell's moment is that of one of its halves, so coarse samples can be made coarser.
"""

from functools import lru_cache

from forksafe_prof._base.units import MS_NS

SHORTEST_PERIOD_NS = 20 * MS_NS  # every other is this times a power of two
_MASK = 2**64 - 1


def _scrambled(number: int) -> int:
    for _ in range(3):
        number = (number + 1) * 0x9E3779B97F4A7C15 & _MASK
        number ^= number >> 29
    return number >> 16


@lru_cache(maxsize=1 << 16)
def _moment(cell: int, period_ns: int) -> int:
    while period_ns > SHORTEST_PERIOD_NS:
        cell, period_ns = 2 * cell + _scrambled(cell ^ period_ns << 20) % 2, period_ns // 2
    return cell * period_ns + _scrambled(cell) % period_ns


class Cells:
    """Times are on the spool's clock. The cells are laid out in Unix time, which hosts have in common."""

    def __init__(self, period_ns: int, unix_less_own_ns: int) -> None:
        self.period_ns = period_ns
        self._shift_ns = unix_less_own_ns

    def doubled(self) -> "Cells":
        return Cells(2 * self.period_ns, self._shift_ns)

    def next_from(self, time_ns: int) -> tuple[int, int]:
        """The first moment that is not before this time, and the start of its cell."""
        period_ns, unix_ns = self.period_ns, time_ns + self._shift_ns
        cell = unix_ns // period_ns
        if (moment_ns := _moment(cell, period_ns)) < unix_ns:
            cell += 1
            moment_ns = _moment(cell, period_ns)
        return moment_ns - self._shift_ns, cell * period_ns - self._shift_ns
