"""Shows what thinning left out of one process's details, as one slice for each name."""

from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.sink import Sink
from forksafe_prof._spool import left_out

_MOST_NAMES = 200


class LeftOutExporter:
    def __init__(self, sink: Sink, tracks: Tracks) -> None:
        self._sink = sink
        self._tracks = tracks
        self._writers: list[left_out.LeftOut] = []

    def on_record(self, thread: int, time_ns: int, body: bytes) -> None:
        self._writers.append(left_out.unpack(body))

    @property
    def events(self) -> int:
        return sum(entry.events for writer in self._writers for entry in writer.entries.values())

    @property
    def until_ns(self) -> int:
        """When the last of them ended, or 0."""
        return max((writer.until_ns for writer in self._writers), default=0)

    def write(self) -> None:
        whole = left_out.LeftOut()
        for writer in self._writers:
            whole.cover(writer.since_ns, writer.until_ns)
            # Where a writer has no entry for a name, that may be among its others.
            for key in whole.entries.keys() | writer.entries.keys():
                writer.entry(key)
                whole.entry(key)
            for key, entry in writer.entries.items():
                whole.entries[key].add(entry)
            whole.fold(_MOST_NAMES)
        for category, name in sorted(whole.entries, key=lambda key: (-whole.entries[key].total_ns, key)):
            entry = whole.entries[category, name]
            args = {"cat": category, "name": name, "count": entry.events, "total_us": entry.total_ns / 1000}
            args["shorter_than_us"] = entry.shorter_than_ns / 1000
            track = self._tracks.of_thread(0, "left out")
            end_ns = max(whole.until_ns, whole.since_ns + 1)
            self._sink.slice(track, "fsprof", f"left out: {name}", whole.since_ns, end_ns, args)
