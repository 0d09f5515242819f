"""Unrolls a flight recorder's ring into the files that its worker would have left in a capture's spool."""

import heapq
import os
import struct
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.fields import pack_fields
from forksafe_prof._base.units import format_duration
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.rings import MARKS, SAMPLES, RingCopy, segment_header
from forksafe_prof._spool.sample import RUNNING, Sample
from forksafe_prof._spool.sample_records import SampleDecoder
from forksafe_prof._spool.segments import Record


def unroll(ring: RingCopy, spool: str, start_ns: int, end_ns: int) -> None:
    """`start_ns` and `end_ns` are the snapshot's window. The export cuts off what lies outside."""
    records = list(_records(ring))
    # Give the lowest rate that it can have had, so that the export does not wrongly find samples missing.
    facts = {"rate": "1", "collector.python": "ok", "collector.flight": "ok"}
    if shortfalls := "; ".join(_shortfalls(ring, start_ns, end_ns)):
        facts |= {"collector.flight": shortfalls, "remark": shortfalls}
    parts = [_pack(layout.PROCESS, 0, ring.began_ns, pack_fields(ring.facts | facts))]
    parts += (_pack(*record) for record in records if record[0] not in (layout.PROCESS, layout.USAGE))
    parts.append(_pack(layout.PROCESS, 0, ring.last_ns, pack_fields({})))
    data = b"".join(parts)
    with open(f"{spool}/{ring.worker}-0-0.seg", "wb") as file:
        file.write(segment_header(ring.pid, ring.ppid, ring.birth_ns, ring.namespace, len(data)) + data)
    size = layout.RESOURCES.size - bodies.U64.size
    with open(f"{spool}/{ring.worker}{layout.RESOURCES_ENDING}", "wb") as file:
        for kind, _, time_ns, body in records:
            if kind == layout.USAGE and len(body) >= size:
                file.write(bodies.U64.pack(time_ns) + body[:size])


def _pack(kind: int, thread: int, time_ns: int, body: bytes) -> bytes:
    body += bytes(-len(body) % 8)
    return layout.RECORD.pack(layout.RECORD.size + len(body) << 8 | kind, thread, time_ns) + body


def _records(ring: RingCopy) -> Iterator[Record]:
    samples = (record for chunk in ring.lanes[SAMPLES] for record in ring.records(chunk))
    return heapq.merge(_marks(ring), samples, key=itemgetter(2))


def _marks(ring: RingCopy) -> Iterator[Record]:
    """The spans and steps, without repeats.

    Each chunk begins by repeating the open spans and the current step, in case older chunks are overwritten.
    """
    open_spans: set[bytes] = set()
    has_step = False
    for chunk in ring.lanes[MARKS]:
        for record in ring.records(chunk):
            kind, _, _, body = record
            if kind == layout.SPAN_BEGIN:
                if body[:8] in open_spans:
                    continue
                open_spans.add(body[:8])
            elif kind == layout.SPAN_END:
                open_spans.discard(body[:8])
            elif kind == layout.STEP:
                if has_step and int.from_bytes(body[8:12], "little") & layout.BEGAN_EARLIER:
                    continue
                has_step = True
            yield record


def _shortfalls(ring: RingCopy, start_ns: int, end_ns: int) -> Iterator[str]:
    for what, lane in zip(("spans", "samples"), ring.lanes, strict=True):
        first = next(ring.records(lane[0]), None) if lane and lane[0].turn > 1 else None
        if first and first[2] > start_ns:
            held = format_duration(max(min(ring.last_ns, end_ns) - first[2], 0))
            yield f"its ring had room for only its last {held} of {what}"
    if ring.crowded_ns > start_ns:
        yield "it had too many spans open for its ring, so some that began earlier may be missing"
    if ring.dropped:
        yield f"{ring.dropped} events were too large for its ring (such a span keeps only its name)"
    if ring.facts.get("left") == "off":
        yield "its flight recorder was turned off"
    yield from (f"its ring {what}" for what in ring.damage)


class LastMoments:
    """What a worker was doing when its ring ends."""

    def __init__(self, ring: RingCopy) -> None:
        self._names = {ring.pid: "MainThread"}
        self._own_folder = ring.facts.get("package", "") + os.sep
        self._open: dict[bytes, tuple[int, bytes]] = {}
        self._ended: dict[int, bytes] = {}
        self._samples: dict[int, Sample] = {}  # each thread's latest
        self._decoder = SampleDecoder(lambda sample: self._samples.update({sample.tid: sample}), self._names)
        self._last_ns = ring.last_ns
        self._resident: int | None = None
        for record in _records(ring):
            try:
                self._read(*record)
            except (KeyError, ValueError, struct.error, FormatError):
                continue  # a damaged record; the export reports those
        self._decoder.finish()

    def _read(self, kind: int, thread: int, time_ns: int, body: bytes) -> None:
        if kind == layout.SPAN_BEGIN:
            self._open[body[:8]] = (thread, body)
        elif kind == layout.SPAN_END:
            thread, self._ended[thread] = self._open.pop(body[:8])
        elif kind == layout.THREAD:
            self._names[thread] = bodies.text_at(body, 0)[0]
        elif kind in self._decoder.handlers:
            self._decoder.handlers[kind](thread, time_ns, body)
        elif kind == layout.USAGE:
            self._resident = bodies.U64.unpack_from(body, 8)[0]

    def as_data(self) -> dict[str, Any]:
        sampled_ns = self._decoder.latest_ns
        last = {tid: s for tid, s in self._samples.items() if s.until_ns >= sampled_ns and s.frames}
        tids = last.keys() | {thread for thread, _ in self._open.values()}
        threads = [
            {
                "tid": tid,
                "name": self._names.get(tid, ""),
                "open_spans": [_span(body) for thread, body in self._open.values() if thread == tid],
                "last_ended_span": _span(self._ended[tid]) if tid in self._ended else None,
                **self._doing(last.get(tid)),
            }
            for tid in sorted(tids or self._ended)
        ]
        sample_age_s = (self._last_ns - sampled_ns) / 1e9 if sampled_ns else None
        return {"resident_bytes": self._resident, "sample_age_s": sample_age_s, "threads": threads}

    def _doing(self, sample: Sample | None) -> dict[str, Any]:
        if sample is None:
            return {"frames": [], "left_out": 0, "state": "", "subject": "", "holds_gil": False}
        frames = [
            {"name": frame.name, "file": frame.file, "line": frame.line or frame.first_line}
            for frame in sample.frames[sample.cut_at :]
            if not frame.file.startswith(self._own_folder)
        ]
        return {
            "frames": frames,
            "left_out": sample.cut_at + sample.cut,
            "state": RUNNING if sample.running_ns else sample.wait,
            "subject": sample.subject,
            "holds_gil": sample.holds_gil,
        }


def _span(body: bytes) -> dict[str, Any]:
    """Arguments as text: JSON has no NaN."""
    name, args = "?", {}
    try:
        name, offset = bodies.text_at(body, bodies.SPAN_BEGIN.size)
        for _ in range(bodies.SPAN_BEGIN.unpack_from(body)[3]):
            key, offset = bodies.text_at(body, offset)
            value, offset = bodies.value_at(body, offset)
            args[key] = str(value)
    except (struct.error, FormatError):
        pass
    return {"name": name, "args": args}
