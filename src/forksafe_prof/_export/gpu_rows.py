"""The rows of a process's GPUs. Kineto's pid for them is the device's number, which processes would share."""

from array import array
from bisect import bisect_right
from collections.abc import Callable

from forksafe_prof._formats.sink import Sink, Track


class _Lane:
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
        self._lanes: dict[tuple[int, int], list[_Lane]] = {}

    def place(self, device: int, stream: int, start_ns: int, end_ns: int) -> Track:
        """Kernels of one stream can overlap, as in a graph. Viewers would drop one of the two."""
        lanes = self._lanes.setdefault((device, stream), [])
        for lane in lanes:
            if lane.take(start_ns, end_ns):
                return lane.track
        if device not in self.pids:
            self.pids[device] = self._made_up_id()
        lanes.append(_Lane(Track(self.pids[device], self._made_up_id() if lanes else stream)))
        lanes[-1].take(start_ns, end_ns)
        return lanes[-1].track

    def write_names(self, sink: Sink, role: str) -> None:
        for device, pid in self.pids.items():
            sink.name_process(pid, f"{role} / GPU {device}")
        for (_, stream), lanes in self._lanes.items():
            for index, lane in enumerate(lanes):
                sink.name_track(
                    lane.track, f"stream {stream} (overlap {index})" if index else f"stream {stream}"
                )
