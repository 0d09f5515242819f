"""Pairs the beginnings and ends of spans, and finds each a row on which it nests."""

from dataclasses import dataclass, field

from forksafe_prof._export.external_ids import ExternalIds
from forksafe_prof._export.links import Links
from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.conventions import EXTERNAL_ID, SPAN_CATEGORY, UNFINISHED
from forksafe_prof._formats.sink import Sink, Track


@dataclass(slots=True)
class _OpenSpan:
    name: str
    start_ns: int
    args: dict[str, object]
    thread: int
    task: int
    external_id: int = 0
    link: tuple[int, str] | None = None


@dataclass(slots=True)
class _SpanRow:
    track: Track
    open: dict[int, _OpenSpan] = field(default_factory=dict)  # outermost first
    free_from_ns: int = 0


class SpanExporter:
    """A thread's spans go on its own row. An asyncio task borrows a row for as long as it has spans open."""

    def __init__(self, sink: Sink, tracks: Tracks, links: Links, ids: ExternalIds) -> None:
        self._ids = ids or None
        self._links = links
        self._sink = sink
        self._tracks = tracks
        self._row_of_span: dict[int, _SpanRow] = {}
        self._row_of_owner: dict[tuple[int, int], _SpanRow] = {}
        self._idle_rows: dict[int, list[_SpanRow]] = {}
        self._task_row_counts: dict[int, int] = {}
        self._overlap_rows: dict[int, list[_SpanRow]] = {}

    def track_of(self, thread: int, task: int) -> Track:
        row = self._row_of_owner.get((thread, task))
        return row.track if row else self._tracks.of_thread(thread)

    def begin(
        self, key: int, thread: int, task: int, time_ns: int, name: str, args: dict[str, object]
    ) -> None:
        row = self._row_of_owner.get((thread, task))
        if row is None:
            row = self._row_of_owner[thread, task] = self._borrow_row(thread, task)
        span = row.open[key] = _OpenSpan(name, time_ns, args, thread, task)
        if self._ids is not None:
            args[EXTERNAL_ID] = span.external_id = next(self._ids.unused)
        self._row_of_span[key] = row

    def _borrow_row(self, thread: int, task: int) -> _SpanRow:
        if not task:
            return _SpanRow(self._tracks.of_thread(thread))
        if idle := self._idle_rows.get(thread):
            return idle.pop()
        number = self._task_row_counts[thread] = self._task_row_counts.get(thread, 0) + 1
        return _SpanRow(self._tracks.of_thread(thread, f"task {number}"))

    def link(self, thread: int, task: int, side: int, key: str) -> None:
        if (row := self._row_of_owner.get((thread, task))) and row.open:
            next(reversed(row.open.values())).link = (side, key)

    def end(self, key: int, time_ns: int) -> None:
        row = self._row_of_span.pop(key, None)
        if row is None:
            return
        is_innermost = key == next(reversed(row.open))
        span = row.open.pop(key)
        if span.external_id:
            self._claim(span, time_ns)
        # Generators and greenlets can end a span while a later one is open. It must then leave the row.
        self._write(row.track if is_innermost else self._overlap_track(span, time_ns), span, time_ns)
        if span.task and not row.open:
            self._idle_rows.setdefault(span.thread, []).append(
                self._row_of_owner.pop((span.thread, span.task))
            )

    def claim_for_open(self) -> None:
        """Spans that never end are written last, but the CUDA calls in them need their ids before that."""
        for row in self._row_of_owner.values():
            for span in reversed(row.open.values()):
                self._claim(span, 2**64)

    def _claim(self, span: _OpenSpan, end_ns: int) -> None:
        # A task's span stays open while other tasks run, so a call made meanwhile may be any task's.
        if self._ids and not span.task and (calls := self._ids.calls.get(span.thread)):
            calls.claim(span.external_id, span.start_ns, end_ns, is_operator=False)

    def _overlap_track(self, span: _OpenSpan, end_ns: int) -> Track:
        rows = self._overlap_rows.setdefault(span.thread, [])
        row = next((row for row in rows if row.free_from_ns <= span.start_ns), None)
        if row is None:
            row = _SpanRow(self._tracks.of_thread(span.thread, f"overlap {len(rows) + 1}"))
            rows.append(row)
        row.free_from_ns = end_ns
        return row.track

    def cut_off(self, time_ns: int) -> None:
        for row in self._row_of_owner.values():
            for span in row.open.values():
                span.args[UNFINISHED] = True
                self._write(row.track, span, time_ns)

    def _write(self, track: Track, span: _OpenSpan, end_ns: int) -> None:
        end_ns = end_ns if end_ns > span.start_ns else span.start_ns
        self._sink.slice(track, SPAN_CATEGORY, span.name, span.start_ns, end_ns, span.args)
        if span.link:  # at its very end, when the thing is ready or received
            self._links.add(*span.link, track, max(end_ns - 1, span.start_ns))
