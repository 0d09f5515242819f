"""The rows of a process's GPUs.

Each GPU gets a made-up pid. Kineto uses the device's number, which would mix the work of different processes.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable

from forksafe_prof._formats.sink import Sink, Track


class _StreamRow:
    def __init__(self, track: Track) -> None:
        self.track = track
        self._starts, self._ends = array("Q"), array("Q")

    def take(self, start_ns: int, end_ns: int) -> bool:
        """False if it would overlap other work. Work arrives mostly in order, but not always."""
        index = bisect_right(self._starts, start_ns)
        if index and self._ends[index - 1] > start_ns:
            return False
        if index < len(self._starts) and self._starts[index] < end_ns:
            return False
        self._starts.insert(index, start_ns)
        self._ends.insert(index, end_ns)
        return True


class GpuRows:
    def __init__(self, made_up_id: Callable[[], int]) -> None:
        self._made_up_id = made_up_id
        self.pids: dict[int, int] = {}  # by device
        self._rows: dict[tuple[int, int], list[_StreamRow]] = {}

    def place(self, device: int, stream: int, start_ns: int, end_ns: int) -> Track:
        """A stream's kernels can overlap, as in a graph. Viewers would drop one, so it gets another row."""
        rows = self._rows.setdefault((device, stream), [])
        for row in rows:
            if row.take(start_ns, end_ns):
                return row.track
        if device not in self.pids:
            self.pids[device] = self._made_up_id()
        rows.append(_StreamRow(Track(self.pids[device], self._made_up_id() if rows else stream)))
        rows[-1].take(start_ns, end_ns)
        return rows[-1].track

    def write_names(self, sink: Sink, role: str) -> None:
        for device, pid in self.pids.items():
            sink.name_process(pid, f"{role} / GPU {device}")
        for (_, stream), rows in self._rows.items():
            for index, row in enumerate(rows):
                sink.name_track(
                    row.track, f"stream {stream} (overlap {index})" if index else f"stream {stream}"
                )
