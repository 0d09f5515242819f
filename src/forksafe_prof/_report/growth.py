"""Whether a process's memory keeps growing, and in which way. docs/report.md gives the thresholds."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median

from forksafe_prof._base.units import MS_NS
from forksafe_prof._formats.conventions import ANONYMOUS, FAULTED, PRIVATE, RESIDENT
from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.memory import Series, end_of_program
from forksafe_prof._report.model import Process

_LEAST_SHARE = 0.1  # of the process's size
_LEAST_NEW_BYTES, _LEAST_NEW_NS = 16e6, 1500 * MS_NS
_LEAST_COPIED_BYTES, _LEAST_COPIED_NS = 32e6, 750 * MS_NS
_PARTS = 5
_STARTS = 20


@dataclass
class Growth:
    process: Process
    start_ns: int
    end_ns: int
    size: float  # by how much it grew
    course: Series  # rises when it grew, as finely as the trace tells that


def new_memory(process: Process) -> Growth | None:
    """Memory that it takes at a steady pace until its recording ends, and does not give back."""
    # The resident size also grows when a mapped file is read, but an older trace has nothing else.
    series = Series.of(process, ANONYMOUS) or Series.of(process, RESIDENT)
    if saves := process.rows(model.SAVES):  # between two of ours, operators pile up in its memory
        after = sorted({bisect_left(series.times, end) for _, end in saves} - {len(series)})
        series = Series((series.times[index], series.sizes[index]) for index in after)
    if len(series) <= _PARTS or max(series.sizes) - min(series.sizes) < _LEAST_NEW_BYTES:
        return None
    series = series.until(end_of_program(process))
    # Leave out any fall at its end, as when the function that holds the memory returns.
    near_peak = 0.95 * max(series.sizes)
    count = 1 + max(index for index, size in enumerate(series.sizes) if size >= near_peak)
    times, sizes = series.times[:count], series.sizes[:count]
    first_ns, end_ns = max(times[0], _end_of_start_up(process)), times[-1]
    if end_ns - first_ns < 0.75 * (series.times[-1] - first_ns):
        return None
    # What it never goes below again, which temporary allocations do not move.
    kept = Series(zip(times, reversed(list(accumulate(reversed(sizes), min))), strict=True))
    for number in range(_STARTS * 2 // 3 + 1):
        start_ns = first_ns + (end_ns - first_ns) * number / _STARTS
        before = bisect_right(times, start_ns)
        if end_ns - start_ns < _LEAST_NEW_NS or count - before < _PARTS:
            break
        size = _steady_growth(kept, start_ns, end_ns)
        # The last tooth of a sawtooth is steady too, but gets no higher than the one before.
        is_new_high = max(sizes[before:]) - max(sizes[:before]) >= size / 2
        if size >= max(_LEAST_NEW_BYTES, _LEAST_SHARE * (kept.at(start_ns) + size)) and is_new_high:
            return Growth(process, int(start_ns), int(end_ns), size, kept)
    return None


def _end_of_start_up(process: Process) -> int:
    """When imports and torch.compile, which both take memory steadily, were last much of its time."""
    marks = frames.IMPORT | frames.COMPILE
    end_ns = spent_ns = 0
    for start, end in intervals.union(*(thread.marked(marks) for thread in process.threads)):
        spent_ns += end - start
        if spent_ns >= (end - process.start_ns) / 2 or end - start >= process.life_ns / 10:
            end_ns = end
    return end_ns or process.start_ns


def _steady_growth(kept: Series, start_ns: float, end_ns: float) -> float:
    """0 unless it grows in every part of that stretch, and does not level off."""
    levels = [kept.at(start_ns + (end_ns - start_ns) * part / _PARTS) for part in range(_PARTS + 1)]
    gains = [after - before for before, after in pairwise(levels)]
    usual = median(gains)
    gains[-1] = min(gains[-1], 2 * usual)  # the last readings cannot tell what is only temporary
    is_even = min(gains) >= 0.4 * usual and gains[0] <= 1.5 * usual and max(gains) <= sum(gains) / 2
    return sum(gains) if is_even and sum(gains[-2:]) >= 0.6 * sum(gains[:2]) else 0


def copied_memory(process: Process) -> Growth | None:
    """Pages that it shared since the fork, and has made its own by writing to them."""
    private, resident, faulted = (Series.of(process, counter) for counter in (PRIVATE, RESIDENT, FAULTED))
    if not process.facts.get("forked") or not (private and resident and faulted):
        return None
    # New memory adds to both sizes, and a copy only to the private one. Unmapping adds to neither.
    lead = [size - resident.at(time) for time, size in zip(private.times, private.sizes, strict=True)]
    gains = (
        min(each - lead[0], size - private.sizes[0]) for each, size in zip(lead, private.sizes, strict=True)
    )
    copied = list(accumulate(gains, max))
    # The most in one step does not count: it is what one collection, or the parent's end, can do.
    rises = [after - before for before, after in pairwise(copied)]
    size = copied[-1]
    if size < max(_LEAST_COPIED_BYTES, _LEAST_SHARE * max(resident.sizes)) or max(rises) > 0.6 * size:
        return None
    early, late = (bisect_left(copied, share * size) for share in (0.1, 0.9))
    if private.times[late] - private.times[early] < min(_LEAST_COPIED_NS, process.life_ns / 2):
        return None
    start_ns, end_ns = private.times[0], private.times[bisect_left(copied, 0.98 * size)]
    # Each copy takes a page fault. Without those, another process wrote to the pages or freed them.
    if faulted.at(end_ns) - faulted.at(start_ns) < size / 2:
        return None
    return Growth(process, int(start_ns), int(end_ns), size, _faults_without_new_memory(process, faulted))


def _faults_without_new_memory(process: Process, faulted: Series) -> Series:
    anonymous = Series.of(process, ANONYMOUS) or Series([(0, 0)])
    gains = (
        max(after - before - max(anonymous.at(end) - anonymous.at(start), 0), 0)
        for (start, before), (end, after) in pairwise(zip(faulted.times, faulted.sizes, strict=True))
    )
    return Series(zip(faulted.times, accumulate(gains, initial=0), strict=True))
