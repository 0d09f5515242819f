"""Keeps a trace to the stretch that was asked for."""

from forksafe_prof._export.sink import Args, Sink, Track
from forksafe_prof._export.spans import BEGAN_EARLIER, CATEGORY, UNFINISHED


class Clipped:
    """A sink. Some events lie outside the window: operators, and the lead-in of a capture by steps."""

    def __init__(self, sink: Sink, start_ns: int, end_ns: int) -> None:
        self._sink = sink
        self._start_ns = start_ns
        self._end_ns = end_ns
        self.name_process = sink.name_process
        self.name_track = sink.name_track

    def slice(
        self, track: Track, category: str, name: str, start_ns: int, end_ns: int, args: Args | None = None
    ) -> None:
        if start_ns < self._start_ns or end_ns > self._end_ns:
            if end_ns <= self._start_ns or start_ns >= self._end_ns:
                return
            if category in (CATEGORY, "cpu_op"):
                cuts = {BEGAN_EARLIER: start_ns < self._start_ns, UNFINISHED: end_ns > self._end_ns}
                args = {**(args or {}), **{mark: True for mark, is_cut in cuts.items() if is_cut}}
            start_ns, end_ns = max(start_ns, self._start_ns), min(end_ns, self._end_ns)
        self._sink.slice(track, category, name, start_ns, end_ns, args)

    def instant(self, track: Track, name: str, time_ns: int) -> None:
        if self._start_ns <= time_ns <= self._end_ns:
            self._sink.instant(track, name, time_ns)

    def counter(self, pid: int, name: str, time_ns: int, value: float) -> None:
        if self._start_ns <= time_ns <= self._end_ns:
            self._sink.counter(pid, name, time_ns, value)

    def arrow(self, name: str, source: Track, source_ns: int, target: Track, target_ns: int) -> None:
        if self._start_ns <= source_ns and target_ns < self._end_ns:
            self._sink.arrow(name, source, source_ns, target, target_ns)
