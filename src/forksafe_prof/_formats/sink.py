"""What a trace format must be able to write. Times are nanoseconds on the spool's clock."""

from collections.abc import Mapping, Sequence
from struct import Struct
from typing import Any, NamedTuple, Protocol

Args = Mapping[str, object]
Event = dict[str, Any]  # as in Chrome trace JSON
Functions = Sequence[tuple[str, str, int]]  # name, file, line
CallRows = bytes | bytearray | memoryview

CALL = Struct("<QQII")  # start, end, index of the function, flags (1 began earlier, 2 unfinished)


class Track(NamedTuple):
    pid: int
    tid: int


Edge = tuple[int, int]  # of a sampled frame: the time, and its thread's CPU time so far in microseconds
# Frames of a stack that end together: the function and start of each, from the outermost, and their end.
EndedFrames = tuple[Track, tuple[tuple[str, str, int], ...], list[Edge], Edge]


class Sink(Protocol):
    def slice(
        self, track: Track, category: str, name: str, start_ns: int, end_ns: int, args: Args | None = None
    ) -> None:
        """Slices of one track must nest. Of two with equal times, the first written is the outer."""

    def calls(self, track: Track, functions: Functions, rows: CallRows) -> None:
        """Exact calls as `CALL` rows, in any order. No two times on the track may be equal.

        Pass the same `functions` each time, and only append to it. A C function has an empty file.
        Damaged rows raise FormatError once the others are written.
        """

    def frames(self, ended: list[EndedFrames], brief_ns: int) -> None:
        """As `slice` for each sampled frame, in order. They must lie within the window.

        A format in which arguments take much room leaves out those of frames shorter than `brief_ns`.
        """

    def instant(self, track: Track, name: str, time_ns: int) -> None: ...

    def counter(self, pid: int, name: str, time_ns: int, value: float) -> None: ...

    def arrow(self, name: str, source: Track, source_ns: int, target: Track, target_ns: int) -> None:
        """Each end lies in a slice that has been written."""

    def event(self, track: Track, time_ns: int, fields: Event) -> None:
        """Any other Chrome event, less its `pid`, `tid` and `ts`. An `id` is a number from 2**32."""

    def name_process(self, pid: int, name: str) -> None: ...

    def name_track(self, track: Track, name: str) -> None: ...


class TraceWriter(Sink, Protocol):
    def close(self, footer: Args) -> None:
        """Ends the file, with the top-level keys that were not known at its start."""
