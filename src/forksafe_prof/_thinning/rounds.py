"""One round of thinning: decides what in a spool has outgrown its allowance, and has that made smaller."""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forksafe_prof._base import procfs
from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.units import NEVER_NS
from forksafe_prof._native import core
from forksafe_prof._spool import layout
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.segments import Record, namespace_of
from forksafe_prof._spool.thinned import Listing, Thinned, WriterFiles
from forksafe_prof._thinning import details, folding
from forksafe_prof._thinning.allowances import (
    SAMPLE_BYTES,
    STATE_BYTES,
    Allowances,
    allowances_of,
    fair_share,
)
from forksafe_prof._thinning.history import History, remove, remove_unfinished
from forksafe_prof._thinning.moments import SHORTEST_PERIOD_NS, Cells
from forksafe_prof._thinning.samples import SampleThinner

_BATCH_BYTES = 12_000_000
_LEAST_TOTALS, _LEAST_DETAIL_BYTES = 16, 2000


class ThinningState(NamedTuple):
    period_ns: int  # of coarse samples, or 0 if there are none
    has_left_out: bool


def state_of(capture: Capture) -> ThinningState:
    found = [writer.thinned for writer in Listing(capture.path).writers if writer.thinned]
    return ThinningState(max((each.period_ns for each in found), default=0), any(e.left_out for e in found))


def is_due(capture: Capture) -> bool:
    """A quick test of whether a round may find something to do."""
    allowed, used = allowances_of(capture), capture.used_bytes()
    age_ns = min(core.now_ns(), capture.control.end_ns()) - capture.start_ns
    may_overflow = age_ns > allowed.whole_ns and used > min(
        allowed.states * STATE_BYTES, allowed.detail_bytes
    )
    return may_overflow or 2 * used > allowed.room_bytes or capture.segments_removed() > 0


def thin(capture: Capture, now_ns: int, allowed: Allowances | None = None) -> None:
    """It may be killed at any moment. A file that has gone, or a full disk, raises OSError."""
    with locked(capture):
        _Round(capture, min(now_ns, capture.control.end_ns()), allowed or allowances_of(capture)).run()
        _recount(capture)


def finish_folding(capture: Capture) -> None:
    """For an export that no round comes before. A killed fold leaves one worker with the samples of others.

    The caller holds the lock. Workers that are in a fold have ended, whether or not we can see them.
    """
    generation = capture.control.generation()
    writers = [found for found in Listing(capture.path).writers if _can_be_thinned(found, generation)]
    folds = ((it.worker, *it.thinned.folded) for it in writers if it.thinned and it.thinned.folded)
    named = {worker for fold in folds for worker in fold}
    folding.resume(capture, (History(capture, found, True) for found in writers if found.worker in named))


def _can_be_thinned(found: WriterFiles, generation: int) -> bool:
    """Earlier generations no longer grow, and a damaged header is left for the export to report."""
    return found.generation == generation and bool(found.thinned or not found.files[0].is_thinned)


@contextlib.contextmanager
def locked(capture: Capture) -> Iterator[None]:
    """Waits for the round that is under way, if any, and keeps others from beginning."""
    descriptor = os.open(capture.path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # NFS does not lock folders. An owner runs one round at a time.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _recount(capture: Capture) -> None:
    """Makes the bytes used agree with the files.

    A process that ends while it makes a segment never gives back what it had reserved, and a killed round
    leaves its last change uncounted. What is under way right now may be miscounted, until the next round.
    """
    capture.control.clear_pending()
    before, found = capture.used_bytes(), 0
    for name in os.listdir(capture.path):
        with contextlib.suppress(FileNotFoundError):
            if name.endswith(".seg.tmp"):  # a killed round's
                os.unlink(f"{capture.path}/{name}")
            elif name == "control" or name.endswith((".seg", *layout.READING_ENDINGS)):
                found += os.path.getsize(f"{capture.path}/{name}")
    capture.control.adjust(found - before if found < before else max(found - capture.used_bytes(), 0), 0, 0)


class _Round:
    def __init__(self, capture: Capture, now_ns: int, allowed: Allowances) -> None:
        self._capture = capture
        self._allowed = allowed
        self._old_ns = now_ns - allowed.whole_ns
        self._is_short_of_room = (
            now_ns < capture.control.end_ns() and 2 * capture.used_bytes() > allowed.room_bytes
        )
        self._now_ns = now_ns
        self._period_ns = 0
        self._most_totals = allowed.totals
        self._samples: list[History] = []
        self._details: list[History] = []
        self._all: list[History] = []

    def run(self) -> None:
        self._look()
        if folding.resume(self._capture, self._all):
            self._look()
        # Ended workers are old first: under a small --max-size, their mostly empty segments alone fill it.
        ended_ns = self._now_ns if self._is_short_of_room else self._old_ns
        if folding.fold(self._capture, self._all, ended_ns, self._allowed.ended_workers, self._fold_samples):
            self._look()
        self._thin_samples()
        self._thin_details()

    def _look(self) -> None:
        capture, listing = self._capture, Listing(self._capture.path)
        generation = capture.control.generation()
        remove(capture, (file for file in listing.replaced if file.generation == generation))

        def has_ended(worker: str) -> bool:
            is_visible = namespace_of(listing.found[worker][0].path) == procfs.pid_namespace()
            return is_visible and not procfs.is_alive(*layout.split_worker_id(worker))

        ended = set(filter(has_ended, listing.found))
        for found in listing.writers:
            if found.generation == generation and found.worker in ended:
                remove_unfinished(capture, found.files[-1])
        # A worker that is found to have ended may have made another segment since the listing.
        self._all = [
            History(capture, found, found.worker in ended)
            for found in Listing(capture.path).writers
            if _can_be_thinned(found, generation)
        ]
        self._samples = [history for history in self._all if history.writer == layout.SAMPLE_WRITER]
        self._details = [
            h for h in self._all if h.writer != layout.SAMPLE_WRITER and details.is_thinnable(h.writer)
        ]
        self._period_ns = max([self._period_ns, *(history.thinned.period_ns for history in self._samples)])

    def _cut_ns(self, histories: list[History], most_bytes: int) -> int:
        """From when records stay whole. If the spool is filling up, no more than `most_bytes` of them do."""
        if self._is_short_of_room:
            stretches = (stretch for history in histories for stretch in history.stretches)
            for _, end_ns, size in sorted(stretches, key=lambda stretch: -stretch[1]):
                if (most_bytes := most_bytes - size) < 0:
                    return max(min(end_ns + 1, self._now_ns), self._old_ns)
        return self._old_ns

    def _thin_samples(self) -> None:
        allowed = self._allowed
        cut_ns = self._cut_ns(self._samples, allowed.room_bytes // 8)
        older = {history: history.older_bytes(cut_ns) for history in self._samples}
        if not self._period_ns and sum(older.values()) <= allowed.states * STATE_BYTES:
            return
        self._period_ns = self._period_ns or SHORTEST_PERIOD_NS
        wants = (history.thinned.totals + size // SAMPLE_BYTES for history, size in older.items())
        self._most_totals = max(fair_share(wants, allowed.totals), _LEAST_TOTALS)
        for history, size in older.items():
            # A round's cost is mostly that of what was thinned before, so a little more is not worth it.
            if size > history.thinned.size // 8 or history.thinned.totals > 2 * self._most_totals:
                self._coarsen(history, cut_ns)
        while True:
            self._look()
            coarse = [history for history in self._samples if history.thinned.period_ns]
            finer = [history for history in coarse if history.thinned.period_ns < self._period_ns]
            states = sum(history.thinned.states for history in coarse)
            if (
                not finer
                and states > allowed.states
                and self._period_ns < self._now_ns - self._capture.start_ns
            ):
                self._period_ns <<= ((states - 1) // allowed.states).bit_length()
                finer = coarse
            if not [history for history in finer if self._coarsen(history, 0)]:
                return

    def _fold_samples(self, history: History, folded: Sequence[History]) -> None:
        self._period_ns = self._period_ns or SHORTEST_PERIOD_NS
        if not self._coarsen(history, NEVER_NS, folded):
            raise FormatError("its samples are damaged")

    def _coarsen(self, history: History, cut_ns: int, folded: Sequence[History] = ()) -> bool:
        """False if its segments are damaged."""
        cells = Cells(self._period_ns, self._capture.wall_ns - self._capture.start_ns)
        thinner = SampleThinner(cells, history.worker)
        try:
            for records in history.older(cut_ns):
                thinner.take(records)
                while thinner.state_count > self._allowed.states and thinner.can_coarsen:  # bounds our memory
                    thinner.coarsen()
            for other in folded:
                thinner.end_recording()
                thinner.take(folding.as_part_of(history.worker, other))
        except FormatError:
            return False
        kept, until_ns = thinner.finish(self._most_totals)
        self._period_ns = thinner.cells.period_ns
        facts = Thinned(whole_from_ns=until_ns, period_ns=self._period_ns, states=thinner.state_count)
        history.replace(kept, facts._replace(totals=thinner.total_count), folded)
        return True

    def _thin_details(self) -> None:
        allowed = self._allowed
        cut_ns = self._cut_ns(self._details, allowed.room_bytes // 4)
        older = {history: history.thinned.size + history.older_bytes(cut_ns) for history in self._details}
        has_begun = self._period_ns or any(history.thinned.left_out for history in older)
        if sum(older.values()) <= (allowed.detail_bytes if has_begun else allowed.untouched_detail_bytes):
            return
        # To half of it, so that they need not be read again in the very next round.
        share = max(fair_share(older.values(), allowed.detail_bytes // 2), _LEAST_DETAIL_BYTES)
        for history, size in older.items():
            if size > share * 5 // 4:
                with contextlib.suppress(FormatError):
                    _thin_detail(history, cut_ns, share)


def _thin_detail(history: History, cut_ns: int, most_bytes: int) -> None:
    records: list[Record] = []
    held_bytes = 0
    for (_, _, size), more in zip(history.stretches, history.older(cut_ns), strict=False):
        if held_bytes > _BATCH_BYTES:
            records, held_bytes = details.thin(history.writer, records, most_bytes), 0
        records += more
        held_bytes += size
    whole_from_ns = max((record[2] for record in records), default=0)
    records = details.thin(history.writer, records, most_bytes)
    left_out = any(record[0] == layout.LEFT_OUT for record in records)
    history.replace(records, Thinned(whole_from_ns=whole_from_ns, left_out=left_out))
