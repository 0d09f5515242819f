"""Makes Kineto's ProfilerStep ranges into whole steps, as ours are."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

from forksafe_prof._report import model
from forksafe_prof._report.model import Process
from forksafe_prof._report.rows import Row, Rows

_STUB_SHARE = 0.1  # of the events of the step before
_GAP_SHARE = 0.01  # of a step


def mend(process: Process, gpu_work: list[Rows]) -> None:
    """`gpu_work` is what it launched."""
    steps = process.rows(model.STEPS)
    *before, last = deque(steps, maxlen=2)
    if before and _is_stub(before[0], last, process.activity.values()):
        process.add(model.UNFINISHED_STEPS, last)
        whole: Iterable[Row] = (step for step in steps if step != last)
    else:
        # A GPU runs behind its CPU, and no later step holds the rest of the last one's work.
        is_followed = process.end_ns - last[1] > last[1] - last[0]
        ends_ns = () if is_followed else (row[1] for work in gpu_work for row in work)
        end_ns = max(chain([last[1]], ends_ns))
        whole = ((step[0], end_ns) if step == last else step for step in steps)
        process.end_ns = max(process.end_ns, end_ns)
    process.kinds[model.STEPS] = Rows(process.store, _without_gaps(whole))


def _is_stub(before: Row, last: Row, slices: Iterable[Rows]) -> bool:
    """The last `step()` begins one more range, which ends with the profiler and holds next to nothing."""
    in_before = in_last = 0
    for row in chain.from_iterable(slices):
        in_before += before[0] <= row[0] < before[1]
        in_last += last[0] <= row[0] < last[1]
    return in_last < _STUB_SHARE * in_before


def _without_gaps(steps: Iterable[Row]) -> Iterator[Row]:
    """Between two ranges lies the profiler's own `step()`, which is part of the loop's period."""
    for (start, end), following in pairwise(chain(steps, [()])):
        is_next = following and 0 < following[0] - end < _GAP_SHARE * (end - start)
        yield start, following[0] if is_next else end
