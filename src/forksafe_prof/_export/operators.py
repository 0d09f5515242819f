"""Puts torch's operators on rows beside their threads. They arrive in the order in which they ended."""

import json
from collections import deque

from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.fields import unpack_fields
from forksafe_prof._export.external_ids import ExternalIds
from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.conventions import EXTERNAL_ID, SPAN_CATEGORY, UNFINISHED
from forksafe_prof._formats.sink import Sink, Track
from forksafe_prof._spool import bodies, layout

_REMEMBERED = 100_000


class _OperatorRow:
    def __init__(self, track: Track) -> None:
        self.track = track
        self._outermost: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED)

    def take(self, start_ns: int, end_ns: int, may_contain: bool) -> bool:
        """True if the slice nests here: each one written so far is inside it, or before it."""
        written, inside = self._outermost, 0
        for other_start_ns, other_end_ns in reversed(written):
            if other_end_ns <= start_ns:
                break
            if other_start_ns < start_ns or other_end_ns > end_ns or not may_contain:
                return False
            inside += 1
        for _ in range(inside):
            written.pop()
        written.append((start_ns, end_ns))
        return True


class OperatorExporter:
    def __init__(self, sink: Sink, tracks: Tracks, ids: ExternalIds) -> None:
        self._ids = ids
        self._os_threads = {0: tracks.os_pid} | ids.torch_threads  # by torch's number
        self._sink = sink
        self._tracks = tracks
        self._rows: dict[tuple[int, bool], list[_OperatorRow]] = {}

    def write(self, body: bytes) -> None:
        end = 8 + bodies.U64.unpack_from(body)[0] * layout.OPERATOR.size
        texts = {int(key): text for key, text in unpack_fields(body[end:]).items()}
        has_ids, unused_ids = bool(self._ids), self._ids.unused
        calls_of = {number: self._ids.calls.get(tid) for number, tid in self._os_threads.items()}
        for start_ns, end_ns, name, shapes, thread, flags in layout.OPERATOR.iter_unpack(body[8:end]):
            args: dict[str, object] = {"Input Dims": json.loads(texts[shapes])} if shapes else {}
            if flags & layout.IS_UNFINISHED:
                args[UNFINISHED] = True
            if end_ns < start_ns:
                raise FormatError("an operator ends before it starts")
            is_async = flags & layout.IS_ASYNC != 0
            track = self._place(thread, is_async, start_ns, end_ns)
            if has_ids:
                args[EXTERNAL_ID] = external_id = next(unused_ids)
                # An async range goes on while its thread does other things.
                if not is_async and (calls := calls_of.get(thread)):
                    calls.operator_track = calls.operator_track or track
                    calls.claim(external_id, start_ns, end_ns, is_operator=True)
            category = SPAN_CATEGORY if flags & layout.IS_ANNOTATION else "cpu_op"
            self._sink.slice(track, category, texts[name], start_ns, end_ns, args)

    def _place(self, thread: int, is_async: bool, start_ns: int, end_ns: int) -> Track:
        rows = self._rows.setdefault((0 if is_async else thread, is_async), [])
        for row in rows:
            if row.take(start_ns, end_ns, not is_async):
                return row.track
        number = f" {len(rows) + 1}" if rows else ""
        if is_async:
            track = self._tracks.of_thread(0, f"async operators{number}")
        elif thread in self._os_threads:
            track = self._tracks.of_thread(self._os_threads[thread], f"operators{number}")
        else:
            track = self._tracks.of_thread(0, f"torch thread {thread} operators{number}")
        rows.append(_OperatorRow(track))
        rows[-1].take(start_ns, end_ns, True)
        return track
