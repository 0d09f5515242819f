"""A process's memory over time, and a role's figures."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable
from itertools import chain
from typing import Any

from forksafe_prof._formats.conventions import PRIVATE, PROPORTIONAL, RESIDENT
from forksafe_prof._report import intervals
from forksafe_prof._report.model import SAMPLES, Process
from forksafe_prof._report.rows import Row

_KINDS = {"private": PRIVATE, "proportional": PROPORTIONAL, "resident": RESIDENT}


class Series:
    """Sizes in bytes, in order of time."""

    def __init__(self, readings: Iterable[Row] = ()) -> None:
        self.times, self.sizes = array("d"), array("d")
        for time_ns, size in readings:
            if not self.times or float(time_ns) > self.times[-1]:
                self.times.append(time_ns)
                self.sizes.append(size)

    @classmethod
    def of(cls, process: Process, counter: str) -> "Series":
        return cls((time_ns, megabytes * 1e6) for time_ns, megabytes in process.rows(counter))

    def __len__(self) -> int:
        return len(self.times)

    def until(self, end_ns: float) -> "Series":
        """It ends with a reading at that moment if it went on, since a flat stretch has only its two ends."""
        count = self.last_by(end_ns) + 1
        last = [(end_ns, self.sizes[count - 1])] if count < len(self) else []
        return Series(chain(zip(self.times[:count], self.sizes[:count], strict=True), last))

    def last_by(self, time_ns: float) -> int:
        """The index of the last reading up to then, or else of the first."""
        return max(bisect_right(self.times, time_ns) - 1, 0)

    def at(self, time_ns: float) -> float:
        """On a straight line between the readings around it."""
        after = bisect_right(self.times, time_ns)
        if after in (0, len(self)):
            return self.sizes[max(after - 1, 0)]
        (t0, t1), (size0, size1) = self.times[after - 1 : after + 1], self.sizes[after - 1 : after + 1]
        return size0 + (size1 - size0) * (time_ns - t0) / (t1 - t0)


def end_of_program(process: Process) -> int:
    """After its last stack an interpreter that exits frees everything, which says nothing of the program."""
    extents = (intervals.extent(thread.segments) for thread in process.threads if process.source == SAMPLES)
    return max((extent[1] for extent in extents if extent), default=process.end_ns)


def describe_memory(processes: list[Process]) -> dict[str, Any]:
    """Of the process with the highest private size, or failing that, resident size."""

    def peaks(process: Process) -> list[float]:
        return [max((row[1] for row in process.rows(kind)), default=-1) for kind in (PRIVATE, RESIDENT)]

    largest = max(processes, key=peaks)
    end_ns: float = end_of_program(largest)
    all_series = {name: Series.of(largest, counter) for name, counter in _KINDS.items()}
    private, resident = all_series["private"], all_series["resident"]
    # The private size is read less often. If memory was freed since, go back, so that the figures agree.
    if (
        private
        and resident
        and resident.sizes[resident.last_by(end_ns)] < private.sizes[private.last_by(end_ns)]
    ):
        end_ns = private.times[private.last_by(end_ns)]
    found: dict[str, Any] = {"pid": largest.pid if resident else None}
    for name, series in all_series.items():
        sizes = series.sizes
        figures = map(round, (sizes[0], sizes[series.last_by(end_ns)], max(sizes))) if sizes else (None,) * 3
        found |= zip((f"{name}_{when}_bytes" for when in ("start", "end", "peak")), figures, strict=True)
    return found | {"private_is_estimated": len(private) > len(all_series["proportional"])}
