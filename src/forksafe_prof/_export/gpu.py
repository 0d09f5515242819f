"""Writes one process's GPU records with Kineto's categories, names and arguments."""

import math
from collections import OrderedDict

from forksafe_prof._base.fields import Fields
from forksafe_prof._export.external_ids import ExternalIds
from forksafe_prof._export.gpu_rows import GpuRows
from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.conventions import EXTERNAL_ID
from forksafe_prof._formats.sink import Sink, Track
from forksafe_prof._spool.gpu_records import (
    CALL,
    KERNEL,
    PEER_COPY,
    TRANSFER,
    WORK,
    GpuNames,
    name_of_transfer,
)

_REMEMBERED = 200_000  # launches; far more than a GPU can have queued

_End = tuple[Track, int]


class _Arrows:
    """From a call to each piece of work that it launched. Either may be read first."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._launches: OrderedDict[int, _End] = OrderedDict()
        self._waiting: OrderedDict[int, list[_End]] = OrderedDict()

    def launch(self, correlation: int, source: _End) -> None:
        self._launches[correlation] = source
        if len(self._launches) > _REMEMBERED:
            self._launches.popitem(last=False)
        for target in self._waiting.pop(correlation, ()):
            self._sink.arrow("ac2g", *source, *target)

    def launched_ns(self, correlation: int) -> int:
        """If that launch is missing, the time of the latest before it, or 0."""
        before = max((known for known in self._launches if known <= correlation), default=None)
        return 0 if before is None else self._launches[before][1]

    def work(self, correlation: int, target: _End) -> None:
        if source := self._launches.get(correlation):
            self._sink.arrow("ac2g", *source, *target)
            return
        self._waiting.setdefault(correlation, []).append(target)
        if len(self._waiting) > _REMEMBERED:
            self._waiting.popitem(last=False)


class GpuExporter:
    def __init__(self, sink: Sink, tracks: Tracks, fields: Fields, ids: ExternalIds) -> None:
        """`fields` are the process's, and fill as its records are read."""
        self._sink = sink
        self._tracks = tracks
        self._fields = fields
        self._ids = ids
        self._arrows = _Arrows(sink)
        self._names = GpuNames()
        self.rows = GpuRows(tracks.made_up_id)
        # Readers match a call to its GPU work by the correlation id alone, but CUPTI counts from 1 in every
        # process. So each process's ids are shifted past those of the processes written before it.
        self.correlation_base = self.highest_correlation = 0
        self.latest_call_ns = 0
        self.has_unmatched_graphs = False

    def on_name(self, thread: int, time_ns: int, body: bytes) -> None:
        self._names.define(body)

    def on_call(self, thread: int, time_ns: int, body: bytes) -> None:
        start_ns, end_ns, key, correlation, callback_id, kind = CALL.unpack_from(body)
        category, name, is_launch = self._names.of_call(key, callback_id, kind)
        link = self._link(correlation, name.endswith("GraphLaunch"))
        args = {"cbid": callback_id, **link}
        external_id, operator_track = self._ids.calls[thread].place(start_ns)
        if external_id:
            args[EXTERNAL_ID] = external_id
        # HolisticTraceAnalysis finds an operator's calls by how they nest on one row, and not by their ids.
        track = self._tracks.of_thread(thread)
        if operator_track:
            track, args["thread"] = operator_track, thread
        self._sink.slice(track, category, name, start_ns, max(end_ns, start_ns), args)
        self.latest_call_ns = max(self.latest_call_ns, end_ns)
        if link and is_launch:
            self._arrows.launch(link["correlation"], (track, start_ns))

    def on_kernel(self, thread: int, time_ns: int, body: bytes) -> None:
        work = WORK.unpack_from(body)
        key, registers, shared_bytes, *shape = KERNEL.unpack_from(body, WORK.size)
        args: dict[str, object] = {"queued": 0, "device": work[3], "context": work[4]}
        args |= {"registers per thread": registers, "shared memory": shared_bytes}
        if count := int(self._fields.get(f"gpu.device.{work[3]}.numSms", 0)):
            args["blocks per SM"] = round(math.prod(shape[:3]) / count, 6)
            args["warps per SM"] = round(math.prod(shape) / 32 / count, 6)
        args |= {"grid": shape[:3], "block": shape[3:]}
        self._write(*self._names.of_kernel(key), work, args)

    def on_transfer(self, thread: int, time_ns: int, body: bytes) -> None:
        work = WORK.unpack_from(body)
        size, kind, direction, source, target, *peers = TRANSFER.unpack_from(body, WORK.size)
        args: dict[str, object] = {"device": work[3], "context": work[4]}
        if kind == PEER_COPY:
            args = {"fromDevice": peers[0], "inDevice": work[3], "toDevice": peers[2]}
            args |= {"fromContext": peers[1], "inContext": work[4], "toContext": peers[3]}
        duration_ns = work[1] - work[0]
        args |= {"bytes": size, "memory bandwidth (GB/s)": size / duration_ns if duration_ns > 0 else "N/A"}
        self._write(*name_of_transfer(kind, direction, source, target), work, args)

    def first_unfinished_ns(self) -> int | None:
        """Once all is read: when the first work that has no end was launched, or an earlier time."""
        text = self._fields.get("gpu.first_unfinished", "")
        return self._arrows.launched_ns(self.correlation_base + int(text)) if text.isdecimal() else None

    def _link(self, correlation: int, is_of_graph: bool) -> dict[str, int]:
        """The argument that joins work to its call. Empty where CUPTI's number may be another call's."""
        if is_of_graph and self._fields.get("gpu.wrong_graph_ids"):
            self.has_unmatched_graphs = True
            return {}
        self.highest_correlation = max(self.highest_correlation, correlation)
        return {"correlation": self.correlation_base + correlation}

    def _write(self, category: str, name: str, work: tuple[int, ...], args: dict[str, object]) -> None:
        start_ns, end_ns, graph_node, device, _, stream, correlation, graph = work
        end_ns, link = max(end_ns, start_ns), self._link(correlation, bool(graph))
        args |= {"stream": stream, **link, "graph id": graph, "graph node id": graph_node}
        if link and (external_id := self._ids.of_work(correlation)):
            args[EXTERNAL_ID] = external_id
        track = self.rows.place(device, stream, start_ns, end_ns)
        self._sink.slice(track, category, name, start_ns, end_ns, args)
        if link:
            self._arrows.work(link["correlation"], (track, start_ns))
