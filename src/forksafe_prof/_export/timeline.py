"""Replays one worker's records into a sink."""

import math
import os
import struct
from collections.abc import Callable

from forksafe_prof._base.errors import FormatError, describe
from forksafe_prof._base.fields import Fields, unpack_fields
from forksafe_prof._export.calls import CallExporter
from forksafe_prof._export.external_ids import ExternalIds
from forksafe_prof._export.gpu import GpuExporter
from forksafe_prof._export.left_out import LeftOutExporter
from forksafe_prof._export.links import Links
from forksafe_prof._export.operators import OperatorExporter
from forksafe_prof._export.samples import SampleExporter
from forksafe_prof._export.shared_rows import MANY_THREADS, SharedRows, write_counts
from forksafe_prof._export.spans import SpanExporter
from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.conventions import BEGAN_EARLIER, SPAN_CATEGORY, UNFINISHED
from forksafe_prof._formats.sink import Sink, Track
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.sample_records import SampleDecoder
from forksafe_prof._spool.segments import Segment

_RecordHandler = Callable[[int, int, bytes], None]


class Timeline:
    def __init__(
        self,
        sink: Sink,
        tracks: Tracks,
        links: Links,
        samples: SampleExporter,
        steps: range | None,
        ids: ExternalIds,
        segments: list[str],
    ) -> None:
        """With `steps`, only the steps with those numbers are written. Give each of `segments` to `read`."""
        self._sink = sink
        self._tracks = tracks
        self._wanted_steps = steps
        self._links = links
        self.left_out = LeftOutExporter(sink, tracks)
        self._spans = SpanExporter(sink, tracks, links, ids)
        self._operators = OperatorExporter(sink, tracks, ids)
        self._calls = CallExporter(sink, tracks, samples.stacks.cells)
        self.samples = samples
        self.decoder = SampleDecoder(samples.add, tracks.thread_names, samples.stacks.tree, samples)
        self._step: tuple[int, int, int] | None = None  # number, start, flags
        self.fields: Fields = {}
        self._named_by_python: set[int] = set()
        self._folded_threads: dict[int, int] = {}  # how many each of thinning's shared rows holds
        self._field_times_ns: dict[str, int] = {}
        self._writer = 0
        self._segments = segments
        self._shared: SharedRows | None = None
        self.gpu = GpuExporter(sink, tracks, self.fields, ids)
        self.ppid = 0
        self.first_ns = 0
        self.last_ns = 0
        self.forks: dict[int, Track] = {}  # by the time that each began
        self.overruns = 0
        self.damage: list[str] = []
        self.unreadable = 0
        self._handlers: dict[int, _RecordHandler] = {
            **self._calls.handlers,
            **self.decoder.handlers,
            layout.PROCESS: self._on_process,
            layout.THREAD: self._on_thread,
            layout.SPAN_BEGIN: self._on_span_begin,
            layout.SPAN_END: self._on_span_end,
            layout.INSTANT: self._on_instant,
            layout.COUNTER: self._on_counter,
            layout.STEP: self._on_step,
            layout.GC: self._on_gc,
            layout.FORK: self._on_fork,
            layout.GPU_NAME: self.gpu.on_name,
            layout.GPU_KERNEL: self.gpu.on_kernel,
            layout.GPU_TRANSFER: self.gpu.on_transfer,
            layout.GPU_CALL: self.gpu.on_call,
            layout.LEFT_OUT: self.left_out.on_record,
            layout.LINK: self._on_link,
            layout.OPERATORS: lambda thread, time_ns, body: self._operators.write(body),
        }

    def read(self, path: str) -> None:
        """Damage costs the rest of one segment at most, and is noted. A failure to read or write raises."""
        with open(path, "rb") as file:
            data = file.read()
        self.samples.stacks.cells.read_beside(path)
        try:
            segment = Segment(data)
            self.ppid = self.ppid or segment.ppid
            self._calls.begin_segment(segment.writer)
            if segment.writer == layout.GPU_WRITER != self._writer:
                self._spans.claim_for_open()
            self._writer = segment.writer
            # Other writers save their records later than the events happened.
            is_prompt = segment.writer in (0, layout.SAMPLE_WRITER)
            handlers = self._handlers
            for kind, thread, time_ns, body in segment.records():
                # If spans went by before Python followed the monitor, the recording is whole only from then.
                if not self.first_ns or (
                    time_ns < self.first_ns and is_prompt and "missed_marks" not in self.fields
                ):
                    self.first_ns = time_ns
                if is_prompt and time_ns > self.last_ns:
                    self.last_ns = time_ns
                if self._shared:
                    thread = self._shared.thread_for(kind, thread, time_ns)
                try:
                    handlers[kind](thread, time_ns, body)
                except (KeyError, ValueError, struct.error, FormatError):
                    self.unreadable += 1
        except FormatError as error:
            self.damage.append(f"segment {os.path.basename(path)} {describe(error)}")
        self.last_ns = max(self.last_ns, self._calls.latest_ns, self.decoder.latest_ns)
        if self.decoder.cores:
            self.fields["cores"] = f"{self.decoder.cores:g}"

    def close(self, end_ns: int) -> Track:
        """Ends what is open at the last known moment. Returns the row that shows the recording's extent."""
        self._spans.cut_off(end_ns)
        self._calls.cut_off(end_ns)
        self.decoder.finish()
        self.samples.close()
        if self._step:
            self._write_step(self._step, end_ns, {UNFINISHED: True})
        self.left_out.write()
        for purpose in ("samples", "native"):
            counts = {(thread, purpose): count for thread, count in self._folded_threads.items()}
            write_counts(self._sink, self._tracks, counts, end_ns)
        track = self._tracks.of_thread(0, "capture")
        self._sink.slice(track, "fsprof", "recording", self.first_ns, max(end_ns, self.first_ns))
        if self._shared:
            self._shared.write_counts(self._sink, self.first_ns)
        self._tracks.write_names(self._sink)
        return track

    def _on_process(self, thread: int, time_ns: int, body: bytes) -> None:
        for name, text in unpack_fields(body).items():
            # The sampler's segments are read after Python's, which may have later news.
            if self._writer != layout.SAMPLE_WRITER or time_ns >= self._field_times_ns.get(name, 0):
                self.fields[name], self._field_times_ns[name] = text, time_ns
        self.samples.stacks.hide(self.fields.get("package", ""))

    def _on_thread(self, thread: int, time_ns: int, body: bytes) -> None:
        """A thread of Python's that is seen as it starts or ends has only the kernel's name."""
        name, is_kernels, folded = bodies.thread_at(body)
        if folded:
            self._folded_threads[thread] = folded
        if not self._shared and len(self._tracks.thread_names) >= MANY_THREADS:
            self._shared = SharedRows(self._segments, self._tracks)
        if not is_kernels:
            self._named_by_python.add(thread)
        elif thread in self._named_by_python:
            return
        self._tracks.thread_names[thread] = name

    def _on_span_begin(self, thread: int, time_ns: int, body: bytes) -> None:
        key, task, flags, count = bodies.SPAN_BEGIN.unpack_from(body)
        name, offset = bodies.text_at(body, bodies.SPAN_BEGIN.size)
        args: dict[str, object] = {}
        while count:
            count -= 1
            arg_name, offset = bodies.text_at(body, offset)
            args[arg_name], offset = bodies.value_at(body, offset)
        if flags & layout.BEGAN_EARLIER:
            args[BEGAN_EARLIER] = True
        self._spans.begin(key, thread, task, time_ns, name, args)

    def _on_span_end(self, thread: int, time_ns: int, body: bytes) -> None:
        self._spans.end(bodies.U64.unpack_from(body)[0], time_ns)

    def _on_instant(self, thread: int, time_ns: int, body: bytes) -> None:
        track = self._spans.track_of(thread, bodies.U64.unpack_from(body)[0])
        self._sink.instant(track, bodies.text_at(body, 8)[0], time_ns)

    def _on_link(self, thread: int, time_ns: int, body: bytes) -> None:
        task, side = bodies.LINK.unpack_from(body)
        key = bodies.text_at(body, bodies.LINK.size)[0]
        if side == layout.GIVER_LEFT_OUT:
            self._links.note_left_out(key, time_ns)
        else:
            self._spans.link(thread, task, side & 1, key)

    def _on_counter(self, thread: int, time_ns: int, body: bytes) -> None:
        name, offset = bodies.text_at(body, 0)
        value, _ = bodies.value_at(body, offset)
        if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
            self._sink.counter(self._tracks.pid, name, time_ns, value)
        else:  # it cannot be plotted, and a loss that turns to nan is worth seeing
            self._sink.instant(self._tracks.of_thread(thread), f"{name} = {value}", time_ns)

    def _on_step(self, thread: int, time_ns: int, body: bytes) -> None:
        number, flags = bodies.STEP.unpack_from(body)
        before = self._step or (number - 1, self.first_ns, layout.BEGAN_EARLIER)
        # If records were dropped in between, it is not known when the step before ended.
        if not flags & layout.BEGAN_EARLIER and before[0] == number - 1:
            self._write_step(before, time_ns, {})
        self._step = (number, time_ns, flags)

    def _write_step(self, step: tuple[int, int, int], end_ns: int, args: dict[str, bool]) -> None:
        number, start_ns, flags = step
        if flags & layout.STEP_LEFT_OUT or (
            self._wanted_steps is not None and number not in self._wanted_steps
        ):
            return
        args |= {BEGAN_EARLIER: True} if flags & layout.BEGAN_EARLIER else {}
        track = self._tracks.of_thread(0, "steps")
        self._sink.slice(
            track, SPAN_CATEGORY, f"ProfilerStep#{number}", start_ns, max(end_ns, start_ns), args
        )

    def _on_gc(self, thread: int, time_ns: int, body: bytes) -> None:
        began_ns, generation, collected = bodies.GC.unpack_from(body)
        args = {"generation": generation, "collected": collected, "thread": thread}
        track = self._tracks.of_thread(0, "garbage collection")
        self._sink.slice(track, "gc", f"gc generation {generation}", began_ns, time_ns, args)

    def _on_fork(self, thread: int, time_ns: int, body: bytes) -> None:
        began_ns, overran = layout.FORK_BODY.unpack_from(body)
        track = self._tracks.of_thread(thread)
        start_ns = max(began_ns, self.first_ns)
        self._sink.slice(track, "fork", "fork", start_ns, time_ns, {"overran": True} if overran else None)
        self.overruns += bool(overran)
        if start_ns == began_ns:
            self.forks[began_ns] = track
