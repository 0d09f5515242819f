"""Folds workers that came and went: those of one role and parent that ran one after another become one."""

import contextlib
import os
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, product

from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.fields import Fields, pack_fields, unpack_fields
from forksafe_prof._base.units import NEVER_NS, SECOND_NS
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.segments import Record, Segment
from forksafe_prof._thinning.history import History
from forksafe_prof._thinning.threads import role_of

# The owner may have heard of those that were there at the start, and would list them as having left nothing.
_OPENING_NS = 2 * SECOND_NS
_FOLDABLE_WRITERS = {0, layout.SAMPLE_WRITER}

# Given a worker's samples and those of the workers that are folded into it, replaces them all.
ThinSamples = Callable[[History, Sequence[History]], None]


def as_part_of(worker: str, history: History) -> Iterator[Record]:
    """All the records of a worker that has ended, as another worker's."""
    pid, new_pid = (layout.split_worker_id(each)[0] for each in (history.worker, worker))
    for kind, thread, time_ns, body in chain.from_iterable(history.older(NEVER_NS)):
        if kind != layout.PROCESS:
            yield kind, new_pid if thread == pid else thread, time_ns, body


class _Ended:
    def __init__(self, writers: dict[int, History]) -> None:
        self.writers = writers
        self.id = writers[0].worker
        self.start_ns = layout.split_worker_id(self.id)[1]
        self.end_ns = max(history.stretches[-1][1] for history in writers.values())
        self.fields: Fields = {}
        self.has_steps = False
        for kind, _, _, body in chain.from_iterable(writers[0].older(NEVER_NS)):
            if kind == layout.PROCESS:
                self.fields |= unpack_fields(body)
            self.has_steps |= kind == layout.STEP
        self.count = int(self.fields.get("folded", 1))
        self.joining: list[_Ended] = []


def fold(
    capture: Capture, histories: Iterable[History], cut_ns: int, most_ended: int, thin_samples: ThinSamples
) -> bool:
    """Returns whether it folded any. The histories are then out of date."""
    by_worker = _by_worker(histories)
    ended = [each for each in by_worker.values() if all(h.has_ended_by(cut_ns) for h in each.values())]
    if len(ended) <= most_ended:
        return False
    parents = {_parent_pid(next(iter(writers.values()))) for writers in by_worker.values()}
    in_trouble = {loss.worker for loss in capture.losses()[0]}
    groups: dict[object, list[_Ended]] = {}
    for writers in ended:
        if 0 not in writers or not writers.keys() <= _FOLDABLE_WRITERS:
            continue
        try:
            worker = _Ended(writers)
        except (FormatError, ValueError):
            continue
        is_named_elsewhere = worker.id in in_trouble or layout.split_worker_id(worker.id)[0] in parents
        is_new = worker.start_ns > capture.start_ns + _OPENING_NS
        if is_new and not worker.has_steps and (worker.count > 1 or not is_named_elsewhere):
            role = role_of(worker.fields.get("role", ""))
            groups.setdefault((role, _parent_pid(writers[0]), len(writers)), []).append(worker)
    growing = [first for group in groups.values() for first in _in_rows(group) if first.joining]
    for first in growing:
        try:
            _fold_into(capture, first, thin_samples)
        except FormatError:
            continue  # the export reports it
    return bool(growing)


def resume(capture: Capture, histories: Iterable[History]) -> bool:
    """Finishes each fold that was killed when it had joined only the samples. Returns as `fold` does."""
    by_worker, has_folded = _by_worker(histories), False
    for writers in by_worker.values():
        samples = writers.get(layout.SAMPLE_WRITER)
        left = [by_worker[each] for each in samples.thinned.folded if each in by_worker] if samples else []
        if left and all(0 in each and each[0].has_ended_by(NEVER_NS) for each in (writers, *left)):
            with contextlib.suppress(FormatError, ValueError):
                first = _Ended(writers)
                first.joining = [_Ended(each) for each in left]
                _fold_into(capture, first, None)
                has_folded = True
    return has_folded


def _by_worker(histories: Iterable[History]) -> dict[str, dict[int, History]]:
    found: dict[str, dict[int, History]] = {}
    for history in histories:
        found.setdefault(history.worker, {})[history.writer] = history
    return found


def _parent_pid(history: History) -> int:
    with open(history.files[0].path, "rb") as file:
        start = file.read(layout.SEGMENT.size)
    try:
        return Segment(start).ppid
    except FormatError:
        return 0


def _in_rows(group: list[_Ended]) -> list[_Ended]:
    """The first worker of each row. Each other joins the row that ended last before it began."""
    rows: list[tuple[int, str, _Ended]] = []
    for worker in sorted(group, key=lambda worker: worker.end_ns):
        index = bisect_right(rows, worker.start_ns, key=lambda row: row[0])
        first = rows.pop(index - 1)[2] if index else worker
        if first is not worker:
            first.joining.append(worker)
        insort(rows, (worker.end_ns, first.id, first))
    return [row[2] for row in rows]


def _fold_into(capture: Capture, first: _Ended, thin_samples: ThinSamples | None) -> None:
    marks, others = first.writers[0], first.joining
    records = list(_with_spans_ended(chain.from_iterable(marks.older(NEVER_NS)), first.end_ns))
    records = [r for r in records if r[0] != layout.PROCESS or "folded" not in unpack_fields(r[3])]
    for other in others:
        records += _with_spans_ended(as_part_of(first.id, other.writers[0]), other.end_ns)
    count, end_ns = first.count + sum(other.count for other in others), others[-1].end_ns
    records.append((layout.PROCESS, 0, end_ns, pack_fields({"folded": str(count)})))
    if thin_samples and (samples := first.writers.get(layout.SAMPLE_WRITER)):
        thin_samples(samples, [other.writers[layout.SAMPLE_WRITER] for other in others])
    # One worker's readings would be taken for those of the whole row.
    for each, ending in product((first, *others), layout.READING_ENDINGS):
        path = f"{capture.path}/{each.id}{ending}"
        try:
            size = os.path.getsize(path)
            os.unlink(path)
        except FileNotFoundError:
            continue
        capture.control.adjust(-size, 0, 0)
    # Last, since nothing then shows that the fold is unfinished.
    marks.replace(
        records, marks.thinned._replace(whole_from_ns=end_ns), [other.writers[0] for other in others]
    )


def _with_spans_ended(records: Iterable[Record], end_ns: int) -> Iterator[Record]:
    """Those that a worker left open would otherwise last through all the workers after it."""
    still_open: dict[bytes, int] = {}
    for record in records:
        if record[0] == layout.SPAN_BEGIN:
            still_open[record[3][: bodies.U64.size]] = record[1]
        elif record[0] == layout.SPAN_END:
            still_open.pop(record[3][: bodies.U64.size], None)
        yield record
    for key, thread in reversed(still_open.items()):
        yield layout.SPAN_END, thread, end_ns, key
