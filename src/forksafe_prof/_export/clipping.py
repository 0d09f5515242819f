"""Keeps a trace to the stretch that was asked for."""

from forksafe_prof._formats import call_rows
from forksafe_prof._formats.conventions import BEGAN_EARLIER, SPAN_CATEGORY, UNFINISHED
from forksafe_prof._formats.sink import Args, CallRows, Event, Functions, Sink, Track


class ClippingSink:
    """Drops or cuts what lies outside the window, and passes the rest on.

    Operators can, and so can all that a capture by steps records before its first step.
    """

    def __init__(self, sink: Sink, start_ns: int, end_ns: int) -> None:
        self._sink = sink
        self._start_ns = start_ns
        self._end_ns = end_ns
        self._covering_window: list[tuple[int, int, Track, str, str, Args | None]] = []
        self.frames = sink.frames
        self.name_process = sink.name_process
        self.name_track = sink.name_track

    def slice(
        self, track: Track, category: str, name: str, start_ns: int, end_ns: int, args: Args | None = None
    ) -> None:
        if start_ns < self._start_ns or end_ns > self._end_ns:
            if end_ns <= self._start_ns or start_ns >= self._end_ns:
                return
            if category in (SPAN_CATEGORY, "cpu_op", call_rows.CATEGORY):
                cuts = {BEGAN_EARLIER: start_ns < self._start_ns, UNFINISHED: end_ns > self._end_ns}
                args = {**(args or {}), **{mark: True for mark, is_cut in cuts.items() if is_cut}}
            if start_ns <= self._start_ns and end_ns >= self._end_ns:
                self._covering_window.append((start_ns, -end_ns, track, category, name, args))
                return
            start_ns, end_ns = max(start_ns, self._start_ns), min(end_ns, self._end_ns)
        self._sink.slice(track, category, name, start_ns, end_ns, args)

    def close(self) -> None:
        """Writes the slices that cover the whole window. Their times are now equal, so the outer go first."""
        for _, _, track, category, name, args in sorted(self._covering_window, key=lambda held: held[:2]):
            self._sink.slice(track, category, name, self._start_ns, self._end_ns, args)

    def calls(self, track: Track, functions: Functions, rows: CallRows) -> None:
        for plain in call_rows.plain_rows(self, track, functions, rows, self._start_ns, self._end_ns):
            self._sink.calls(track, functions, plain)

    def event(self, track: Track, time_ns: int, fields: Event) -> None:
        if fields["ph"] == "M" or self._start_ns <= time_ns <= self._end_ns:
            self._sink.event(track, time_ns, fields)

    def instant(self, track: Track, name: str, time_ns: int) -> None:
        if self._start_ns <= time_ns <= self._end_ns:
            self._sink.instant(track, name, time_ns)

    def counter(self, pid: int, name: str, time_ns: int, value: float) -> None:
        if self._start_ns <= time_ns <= self._end_ns:
            self._sink.counter(pid, name, time_ns, value)

    def arrow(self, name: str, source: Track, source_ns: int, target: Track, target_ns: int) -> None:
        if self._start_ns <= source_ns and target_ns < self._end_ns:
            self._sink.arrow(name, source, source_ns, target, target_ns)
