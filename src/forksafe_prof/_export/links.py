"""Draws an arrow from each span that gave something to the span, in any process, that took it."""

from bisect import bisect_right

from forksafe_prof._formats.sink import Sink, Track
from forksafe_prof._spool import layout


class Links:
    def __init__(self) -> None:
        self._ends: dict[int, dict[str, list[tuple[int, Track]]]] = {layout.GIVES: {}, layout.TAKES: {}}
        self._left_out_ns: dict[str, list[int]] = {}

    def add(self, side: int, key: str, track: Track, time_ns: int) -> None:
        self._ends[side].setdefault(key, []).append((time_ns, track))

    def note_left_out(self, key: str, time_ns: int) -> None:
        """Thinning took a giver from here, so later takers are not those of earlier givers."""
        self._left_out_ns.setdefault(key, []).append(time_ns)

    def write(self, sink: Sink) -> None:
        """Keys repeat, as in each epoch of a persistent loader: a taker gets the latest one given before."""
        for key, takers in self._ends[layout.TAKES].items():
            givers = sorted(self._ends[layout.GIVES].get(key, ()))
            for taken_ns, target in sorted(takers):
                if index := bisect_right(givers, taken_ns, key=lambda giver: giver[0]):
                    given_ns, source = givers.pop(index - 1)
                    if any(given_ns < time_ns <= taken_ns for time_ns in self._left_out_ns.get(key, ())):
                        continue
                    # The arrow joins two slices of 1 ns, not the spans. Perfetto would attach it to a span's
                    # latest child, and reverse it if the target began first, as a wait usually has.
                    sink.slice(source, "handoff", "ready", given_ns, given_ns + 1)
                    sink.slice(target, "handoff", "received", taken_ns, taken_ns + 1)
                    sink.arrow(key.partition(" ")[0], source, given_ns, target, taken_ns)
