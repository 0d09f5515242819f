"""Exports a spool as one trace, or one for each process. It holds one segment in memory at a time."""

import contextlib
import math
import os
import shlex
from collections.abc import Callable, Iterator
from itertools import count

from forksafe_prof._base import procfs
from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.fields import Fields
from forksafe_prof._base.output import has_content, path_aside, split_ending
from forksafe_prof._export import gpu_results, rank_files, results
from forksafe_prof._export.clipping import ClippingSink
from forksafe_prof._export.deletions import Survivors
from forksafe_prof._export.external_ids import ExternalIds
from forksafe_prof._export.links import Links
from forksafe_prof._export.memory import write_memory
from forksafe_prof._export.programs import describe_programs, write_programs
from forksafe_prof._export.resources import describe_load, write_resources
from forksafe_prof._export.results import ProcessResult, Result
from forksafe_prof._export.samples import SampleExporter, SampleListener
from forksafe_prof._export.scope import Scope
from forksafe_prof._export.shown_stacks import ShownStacks
from forksafe_prof._export.sources import SourceExporter
from forksafe_prof._export.thinning_notes import thinning_notes
from forksafe_prof._export.timeline import Timeline
from forksafe_prof._export.tracks import Tracks
from forksafe_prof._formats.conventions import FIRST_MADE_UP_ID, TRACE_VERSION
from forksafe_prof._formats.free_space import Margin
from forksafe_prof._formats.sink import Sink, Track
from forksafe_prof._formats.writing import open_writer
from forksafe_prof._native import core
from forksafe_prof._spool import layout, owner
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.observed import Observed
from forksafe_prof._spool.segments import namespace_of
from forksafe_prof._thinning import rounds

ExportProgress = Callable[[int, int], None]  # segments done, and in all


def finish(
    capture: Capture,
    observed: Observed,
    path: str,
    per_process: bool = False,
    progress: ExportProgress | None = None,
    keeps_spool: bool = False,
    listener: SampleListener | None = None,
) -> Result:
    """Exports a capture that has ended, and removes its spool once the trace is safely written."""
    observed.save(capture.path)
    try:
        exporter = _Exporter(capture, observed, progress, listener)
    except FileNotFoundError:
        raise FsprofError(f"the spool {capture.path} was deleted during the capture") from None
    try:
        result = exporter.write_each(path) if per_process else exporter.write_all(path)
    except (OSError, MemoryError) as error:
        owner.abandon(capture)
        raise FsprofError(
            f"cannot write {exporter.current_file or path}: {describe(error)}. The recording is kept; get it "
            f"with: fsprof recover {shlex.quote(capture.path)} -o FILE{' --per-process' * per_process}"
        ) from None
    if not keeps_spool:
        owner.remove(capture.path)
    return result


def export_so_far(capture: Capture, observed: Observed, path: str, per_process: bool) -> Result:
    """Unlike `finish`, it leaves the spool as it is, whatever happens."""
    exporter = _Exporter(capture, observed, None, None)
    return exporter.write_each(path) if per_process else exporter.write_all(path)


def thin_at_end(capture: Capture) -> None:
    """The last round, which keeps a long capture's trace small. If it fails, the trace is only larger."""
    with contextlib.suppress(OSError):
        if rounds.is_due(capture):
            rounds.thin(capture, core.now_ns())


def _margin_for(capture: Capture, observed: Observed, segments: dict[str, list[str]]) -> Margin:
    """It does not keep `capture`, which would stay mapped in a program until the writer is collected."""
    workers = segments if capture.is_this_boot else {}
    # We cannot see into a container. The owner heard from it, which is out of date in `recover`.
    heard_alive = observed.alive if capture.owner == os.getpid() else ()

    def is_alive(worker: str) -> bool:
        if namespace_of(workers[worker][0]) == procfs.pid_namespace():
            return procfs.is_alive(*layout.split_worker_id(worker))
        return worker in heard_alive

    return Margin(job_is_running=lambda: any(map(is_alive, workers)))


def _cores(fields: Fields) -> float | None:
    try:
        cores = float(fields.get("cores", ""))
    except ValueError:
        return None
    return cores if 0 < cores < math.inf else None


class _Exporter:
    def __init__(
        self,
        capture: Capture,
        observed: Observed,
        progress: ExportProgress | None,
        listener: SampleListener | None,
    ) -> None:
        self._capture = capture
        self._observed = observed
        self._progress = progress
        self._listener = listener
        self._host = capture.fields.get("host", "")
        self._survivors = Survivors(capture)
        found = self._survivors.segments()
        # By birth, so that a parent is written before its children.
        self._segments = dict(sorted(found.items(), key=lambda item: layout.split_worker_id(item[0])[1]))
        self._segments_done = count(1)
        self._segment_count = sum(map(len, found.values()))
        self._made_up_ids = count(FIRST_MADE_UP_ID)
        self._losses = {loss.worker: loss for loss in capture.losses()[0]}
        self._recorded: dict[str, ProcessResult] = {}
        self._latest_with_pid: dict[int, ProcessResult] = {}
        self._forks: dict[tuple[str, str], Track] = {}
        self._links = Links()
        self._stacks = ShownStacks()
        self._sources = SourceExporter()
        self._correlations = 0
        self._external_ids = count(1)
        self._scope = Scope(capture, observed)
        self._notes = results.capture_notes(capture) + self._survivors.notes() + self._scope.notes()
        self._margin = _margin_for(capture, observed, self._segments)
        self.current_file = ""  # for an error's message

    def write_all(self, path: str) -> Result:
        if not self._segments and has_content(path):
            result = self._result(self._unrecorded(), [])
            result.spared = path
            return result
        listed: list[ProcessResult] = []
        with self._trace_file(path, listed, is_only=True) as sink:
            for worker in self._segments:
                self._write_worker(sink, worker, path)
            self._links.write(sink)
            listed += [*self._recorded.values(), *self._unrecorded()]
        return self._result(listed, [path])

    def write_each(self, path: str) -> Result:
        stem, ending = split_ending(path)
        unrecorded = self._unrecorded()  # in every file, since they have none of their own
        for worker in self._segments:
            self._forks, self._links = {}, Links()  # an arrow cannot lead into another file
            pid = self._pid_for(worker)
            file = f"{stem}_{pid}{ending}"
            listed: list[ProcessResult] = []
            with self._trace_file(file, listed) as sink:
                listed += [self._write_worker(sink, worker, file, pid), *unrecorded]
        recorded = list(self._recorded.values())
        for process in rank_files.others_among(recorded):
            self.current_file = path_aside(path, process.file or "")
            rank_files.move(process, self.current_file)
        files = [process.file or "" for process in sorted(recorded, key=lambda p: not p.distributed)]
        return self._result([*recorded, *unrecorded], files)

    def _result(self, processes: list[ProcessResult], files: list[str]) -> Result:
        programs = describe_programs(self._observed.programs, self._capture.start_ns)
        notes = self._notes + thinning_notes(processes) + results.why_no_operators(processes)
        notes += gpu_results.gpu_notes((process.gpu for process in processes), self._capture.options)
        notes += results.cut_stack_notes(sum(process.cut_ns for process in processes))
        return Result(processes, files, self._duration_ns(), notes, programs)

    def _duration_ns(self) -> int:
        if self._capture.stop_reason() == layout.STOP_ORPHANED:  # the stored end is when that was noticed
            return max((p.recorded_ns[1] for p in self._recorded.values() if p.recorded_ns), default=0)
        return self._scope.end_ns - self._scope.start_ns

    @contextlib.contextmanager
    def _trace_file(self, path: str, listed: list[ProcessResult], is_only: bool = False) -> Iterator[Sink]:
        header = {
            "schemaVersion": 1,
            "trace_id": self._capture.id,
            "host_name": self._host,
            "displayTimeUnit": "ms",
            "baseTimeNanoseconds": self._capture.wall_ns,
        }
        self.current_file = path
        with open_writer(path, header, self._capture.start_ns, self._margin) as writer:
            sink = ClippingSink(writer, self._scope.start_ns, self._scope.end_ns)
            yield sink
            programs = write_programs(sink, self._observed.programs, listed, self._made_up_ids, is_only)
            sink.close()
            outcome = "traced" if self._segments else "failed"
            reasons = self._notes or ([] if self._segments else ["no process recorded anything"])
            reasons = reasons + thinning_notes(listed)
            summary = {
                "version": TRACE_VERSION,
                "duration_us": self._duration_ns() / 1000,
                "hosts": [{"host": self._host, "outcome": outcome, "reason": "; ".join(reasons)}],
                "processes": [process.as_data() for process in listed],
                "programs": describe_programs(programs, self._capture.start_ns),
            }
            ranks = [process.distributed for process in listed if process.distributed]
            distributed = {"distributedInfo": ranks[0]} if len(ranks) == 1 else {}
            devices = gpu_results.trace_keys(process.gpu for process in listed)
            writer.close({**devices, **distributed, "fsprof": summary, "traceName": os.path.basename(path)})

    def _pid_for(self, worker: str) -> int:
        os_pid = layout.split_worker_id(worker)[0]
        return next(self._made_up_ids) if os_pid in self._latest_with_pid else os_pid

    def _write_worker(self, sink: Sink, worker: str, path: str, pid: int | None = None) -> ProcessResult:
        capture, os_pid = self._capture, layout.split_worker_id(worker)[0]
        pid = pid or self._pid_for(worker)
        tracks = Tracks(pid, os_pid, self._made_up_ids)
        *earlier, latest = self._survivors.recordings[worker]
        stretches = []
        for paths in earlier:
            timeline = self._replay(sink, tracks, worker, paths)
            self._close(sink, worker, timeline, timeline.last_ns)
            stretches.append((timeline.first_ns, timeline.last_ns))
        timeline = self._replay(sink, tracks, worker, latest)
        seen_ns = write_resources(sink, pid, f"{capture.path}/{worker}{layout.RESOURCES_ENDING}")
        write_memory(sink, pid, f"{capture.path}/{worker}{layout.MEMORY_ENDING}")

        parent_id = timeline.fields.get("parent", "")
        parent = self._recorded.get(parent_id) or self._latest_with_pid.get(timeline.ppid)
        process = ProcessResult(pid, os_pid, parent.pid if parent else timeline.ppid, self._host, file=path)
        end_ns = results.describe_recording(process, worker, timeline, self._scope, seen_ns)
        process.reasons += self._scope.shortfall(worker)
        process.collectors["resources"] = "ok" if seen_ns else self._why_no_resources(process)
        if loss := self._losses.get(worker):
            results.apply_loss(process, loss)
        if (why := results.why_cut_short(capture)) and end_ns == capture.control.end_ns() and not loss:
            process.reasons.append(f"cut short: {why}")
        self._survivors.describe_gaps(process, worker, [*stretches, (timeline.first_ns, end_ns)])

        self._close(sink, worker, timeline, end_ns)
        process.cores = _cores(timeline.fields)
        start_ns = max(timeline.first_ns, self._scope.start_ns)
        process.load = describe_load(f"{capture.path}/{worker}{layout.LOAD_ENDING}", start_ns, end_ns)
        process.cut_ns, process.torn_ns = timeline.samples.cut_ns, timeline.samples.torn_ns
        sink.name_process(pid, process.role)
        self._recorded[worker] = self._latest_with_pid[os_pid] = process
        return process

    def _replay(self, sink: Sink, tracks: Tracks, worker: str, segments: list[str]) -> Timeline:
        window_ns = max(self._scope.start_ns, self._observed.ready_ns), self._scope.end_ns
        samples = SampleExporter(sink, tracks, window_ns, self._listener, self._stacks)
        ids = ExternalIds(segments, tracks.os_pid, self._external_ids)
        timeline = Timeline(sink, tracks, self._links, samples, self._scope.steps_of(worker), ids, segments)
        timeline.gpu.correlation_base = self._correlations
        for segment in segments:
            timeline.read(segment)
            if self._progress:
                self._progress(next(self._segments_done), self._segment_count)
        ids.free()
        self._correlations += timeline.gpu.highest_correlation
        timeline.last_ns = max(timeline.last_ns, timeline.gpu.latest_call_ns)
        timeline.first_ns = timeline.first_ns or self._capture.start_ns
        return timeline

    def _close(self, sink: Sink, worker: str, timeline: Timeline, end_ns: int) -> None:
        track, fields = timeline.close(end_ns), timeline.fields
        self._sources.write(
            sink, track, self._capture.start_ns, timeline.samples.files, self._started_ns(fields)
        )
        timeline.gpu.rows.write_names(sink, fields.get("role", "forked child"))
        fork_ns = fields.get("fork_ns", "")
        if source := self._forks.pop((fields.get("parent", ""), fork_ns), None):
            sink.arrow("fork", source, int(fork_ns), track, timeline.first_ns)
        self._forks |= {(worker, str(began_ns)): source for began_ns, source in timeline.forks.items()}

    def _started_ns(self, fields: Fields) -> int:
        """0 if it is not known, or if the spool is another host's, whose files are not these."""
        started_ns = fields.get("started_ns", "")
        return int(started_ns) if started_ns.isdecimal() and self._host == os.uname().nodename else 0

    def _why_no_resources(self, process: ProcessResult) -> str:
        if process.folded:
            return "they are not kept for workers that are folded together"
        return (
            "it had ended before it was measured"
            if self._observed.resources == "ok"
            else self._observed.resources
        )

    def _unrecorded(self) -> list[ProcessResult]:
        """The processes that left no segment. The owner saw them, or they left a loss in the control file."""
        known_pids = {layout.split_worker_id(worker)[0] for worker in (*self._segments, *self._losses)}
        found: dict[str, ProcessResult] = {}
        for seen in self._observed.processes:
            pid, worker = int(seen["pid"]), seen.get("worker")
            if worker in self._segments or (not worker and pid in known_pids):
                continue
            names = (seen.get(name, "") for name in ("job", "role", "command"))
            process = ProcessResult(pid, pid, int(seen.get("ppid", 0)), self._host)
            process.job, process.role, process.command = names
            process.outcome, process.reasons = seen["outcome"], [seen["reason"]]
            found[worker or str(pid)] = process
            known_pids.add(pid)
        for worker, loss in self._losses.items():
            if worker not in self._segments:
                process = found.setdefault(worker, ProcessResult(loss.pid, loss.pid, loss.ppid, self._host))
                results.apply_loss(process, loss)
        return list(found.values())
