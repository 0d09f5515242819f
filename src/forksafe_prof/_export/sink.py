"""What a trace format must be able to write. Times are nanoseconds on the spool's clock."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

Args = Mapping[str, object]
Event = dict[str, Any]  # as in Chrome trace JSON


class Track(NamedTuple):
    pid: int
    tid: int


class Sink(Protocol):
    def slice(
        self, track: Track, category: str, name: str, start_ns: int, end_ns: int, args: Args | None = None
    ) -> None:
        """Slices of one track must nest. Of two with equal times, the first written is the outer."""

    def instant(self, track: Track, name: str, time_ns: int) -> None: ...

    def counter(self, pid: int, name: str, time_ns: int, value: float) -> None: ...

    def arrow(self, name: str, source: Track, source_ns: int, target: Track, target_ns: int) -> None:
        """Each end lies in a slice that has been written."""

    def name_process(self, pid: int, name: str) -> None: ...

    def name_track(self, track: Track, name: str) -> None: ...
