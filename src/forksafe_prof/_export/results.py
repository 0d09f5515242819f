"""What became of each process in a capture, and why."""

import errno
import os
from dataclasses import dataclass, field
from typing import Any

from forksafe_prof._base.fields import Fields
from forksafe_prof._base.units import MS_NS, format_duration, format_size
from forksafe_prof._export.gpu_results import GpuResult, describe_gpu
from forksafe_prof._export.sample_results import sample_shortfalls, sampled_until
from forksafe_prof._export.scope import Scope
from forksafe_prof._export.timeline import Timeline
from forksafe_prof._spool import disk, layout
from forksafe_prof._spool.capture import Capture, Loss
from forksafe_prof._spool.collector_states import NO_PYTHON, OK, OPS_NOTHING_TO_RECORD

LATE_NS = 100 * MS_NS


@dataclass
class ProcessResult:
    pid: int  # as in the events
    os_pid: int
    ppid: int
    host: str
    job: str = ""
    role: str = ""
    command: str = ""
    outcome: str = "traced"
    reasons: list[str] = field(default_factory=list)
    dropped: int = 0
    collectors: Fields = field(default_factory=dict)
    recorded_ns: tuple[int, int] | None = None  # from the capture's start
    file: str | None = None
    distributed: dict[str, object] = field(default_factory=dict)  # for a rank's own process
    gpu: GpuResult = field(default_factory=GpuResult)
    cores: float | None = None  # that it may use
    is_forked: bool = False  # with no exec since
    is_new: bool = False  # it was forked or armed within the window
    has_returned: bool = False  # its program came to its end, or its own trace() did
    load: dict[str, float] = field(default_factory=dict)  # see `describe_load`
    cut_ns: int = 0  # the sampled time with a stack that was cut
    torn_ns: int = 0  # likewise
    # What thinning did. Times are from the capture's start.
    coarse: tuple[int, int] | None = None  # until when its samples are coarse, and their period
    left_out: tuple[int, int] | None = None  # until when events were left out, and how many
    folded: int = 0  # how many workers it stands for, if it is more than one

    def as_data(self) -> dict[str, Any]:
        start_us, end_us = (ns / 1000 for ns in self.recorded_ns) if self.recorded_ns else (None, None)
        return {
            "pid": self.pid,
            "ppid": self.ppid,
            "os_pid": self.os_pid,
            "host": self.host,
            "job": self.job,
            "role": self.role,
            "command": self.command,
            "outcome": self.outcome,
            "reason": "; ".join(self.reasons),
            "dropped": self.dropped,
            "collectors": self.collectors,
            "start_us": start_us,
            "end_us": end_us,
            "cores": self.cores,
            **self.load,
            **({"forked": True} if self.is_forked else {}),
            **({"new": True} if self.is_new else {}),
            **({"folded": self.folded} if self.folded else {}),
            "returned": self.has_returned,
            "cut_us": self.cut_ns / 1000,
            "torn_us": self.torn_ns / 1000,
            **({"gpu_uuids": self.gpu.uuids} if self.gpu.uuids else {}),
            **({"gpu_lost": self.gpu.lost} if self.gpu.lost else {}),
            **({"gpu_unknown_us": self.gpu.unknown_ns / 1000} if self.gpu.unknown_ns else {}),
        }


@dataclass
class Result:
    processes: list[ProcessResult]
    files: list[str]
    duration_ns: int
    notes: list[str]  # about the capture as a whole
    programs: list[dict[str, Any]] = field(default_factory=list)  # children that are not Python
    spared: str = ""  # an existing file that was not replaced, because nothing was recorded

    def has_recording(self) -> bool:
        return any(process.recorded_ns for process in self.processes)

    def why_spared(self) -> str:
        """In one line, for `trace()`, which prints no table."""
        reasons = dict.fromkeys(reason for process in self.processes for reason in process.reasons)
        return spared_note(self.spared) + (f": {'; '.join(reasons)}" if reasons else "")


def spared_note(path: str) -> str:
    return f"nothing was recorded, so {path} is left as it was"


def explain_cause(cause: int) -> str:
    if cause == layout.CAUSE_SIZE:
        return "--max-size left no room"
    if cause == layout.CAUSE_DISK:
        return disk.NEARLY_FULL
    if cause == errno.ENOENT:
        return "the spool had been deleted, or was out of its reach, as after a chroot"
    if cause == errno.EPROTO:
        return "its forksafe-prof cannot do what the capture asks"
    return f"cannot write to the spool: {os.strerror(cause)}"


def why_cut_short(capture: Capture) -> str:
    """Empty unless the capture stopped for lack of space."""
    cause = {layout.STOP_SIZE: layout.CAUSE_SIZE, layout.STOP_DISK: layout.CAUSE_DISK}.get(
        capture.stop_reason()
    )
    return explain_cause(cause) if cause else ""


def capture_notes(capture: Capture) -> list[str]:
    notes = [text for name, text in capture.fields.items() if name.startswith("note.")]
    if capture.stop_reason() == layout.STOP_SIZE:
        notes.append(
            f"the capture stopped early: its spool reached --max-size ({format_size(capture.max_bytes)})"
        )
    if capture.stop_reason() == layout.STOP_DISK:
        notes.append(f"the capture stopped early: {disk.NEARLY_FULL}")
    if capture.stop_reason() == layout.STOP_ORPHANED:
        notes.append("the capture stopped because the process that began it had ended")
    _, unnamed, dropped = capture.losses()
    if unnamed:
        notes.append(
            f"{unnamed} more processes were busy or dropped events ({dropped} in all), too many to name"
        )
    return notes


def why_no_operators(processes: list[ProcessResult]) -> list[str]:
    """A note if no process had operators to record. It is normal for some to have none."""
    states = {process.collectors["ops"] for process in processes if "ops" in process.collectors}
    if states and states <= set(OPS_NOTHING_TO_RECORD):
        return [f"no process recorded operators: {min(states, key=OPS_NOTHING_TO_RECORD.index)}"]
    return []


def cut_stack_notes(cut_ns: int) -> list[str]:
    note = f"for {format_duration(cut_ns)} a stack was too deep to keep whole, so its middle was cut"
    return [note] if cut_ns else []


def apply_loss(process: ProcessResult, loss: Loss) -> None:
    process.dropped += loss.dropped
    if loss.cause == layout.CAUSE_BUSY:
        process.outcome = "busy"
        process.reasons = process.reasons or ["it was recording another capture"]
    elif loss.cause == layout.CAUSE_DELETED:
        if not process.recorded_ns:
            process.outcome, process.reasons = "failed", ["its files in FSPROF_DIR were deleted"]
    elif process.recorded_ns:
        process.reasons.append(f"{loss.dropped} events were dropped: {explain_cause(loss.cause)}")
    else:
        process.outcome, process.reasons = "failed", [explain_cause(loss.cause)]


def describe_recording(
    process: ProcessResult, worker: str, timeline: Timeline, scope: Scope, seen_ns: int
) -> int:
    """Fills in what the worker's own records say. Returns its last known moment in the window."""
    fields, capture, observed, window_end_ns = timeline.fields, scope.capture, scope.observed, scope.end_ns
    if fields.get("rank", "").isdecimal() and fields.get("world_size", "").isdecimal():
        process.distributed = {name: int(fields[name]) for name in ("rank", "world_size")}
        process.distributed["backend"] = fields.get("backend", "")
    process.role = fields.get("role", "forked child")
    process.is_forked = bool(fields.get("parent"))
    birth_ns = layout.split_worker_id(worker)[1]
    process.is_new = birth_ns >= scope.start_ns
    process.job, process.command = fields.get("job", ""), fields.get("command", "")
    if "before_python" in fields and "collector.gc" not in fields:
        for name in ("gc", "gpu", *(() if fields.get("python") == "sample" else ("python",))):
            fields.setdefault(f"collector.{name}", NO_PYTHON)
    process.collectors = {k.partition(".")[2]: v for k, v in fields.items() if k.startswith("collector.")}
    process.dropped = timeline.unreadable
    _describe_thinning(process, timeline, capture.start_ns)
    process.reasons += timeline.damage + ([fields["remark"]] if "remark" in fields else [])
    if timeline.unreadable:
        process.reasons.append(f"{timeline.unreadable} records could not be read")

    left = fields.get("left")
    # Then its recording ended because files were deleted, and the window closed before it had joined again.
    is_outdated = timeline.first_ns < capture.renewed_ns
    stayed = timeline.last_ns >= window_end_ns or (worker in observed.alive and not left and not is_outdated)
    end_ns = window_end_ns if stayed else min(window_end_ns, max(timeline.last_ns, 0 if left else seen_ns))
    has_exited = left == "exit" and "interrupted" not in fields and timeline.last_ns <= window_end_ns
    process.has_returned = has_exited or process.os_pid == capture.owner
    start_ns = max(timeline.first_ns, scope.start_ns)
    process.recorded_ns = (start_ns - capture.start_ns, max(end_ns, start_ns) - capture.start_ns)
    when = f"{format_duration(max(end_ns - capture.start_ns, 0))} into the capture"
    if not stayed and left == "stop":
        process.reasons.append(f"it called stop() {when}")
    elif is_outdated and worker in observed.alive:
        process.reasons.append(f"it is missing from {when}: files in FSPROF_DIR were deleted")
    elif not stayed and left not in ("steps", "off") and observed.names_exits:
        process.outcome = "exited"
        process.reasons.append(f"it ended {when}")

    due_ns = max(capture.start_ns, observed.ready_ns, birth_ns)
    if timeline.first_ns - due_ns > LATE_NS and due_ns > capture.renewed_ns:
        process.reasons.append(f"it joined {format_duration(timeline.first_ns - due_ns)} late")
    # A worker can record spans before the record that names its mode. If it died in between, the mode is
    # the one that the capture asked for.
    mode = fields.get("python", capture.options.get("python"))
    if mode == "calls":
        if process.collectors.setdefault("python", "it ended while the call tracer was starting") != OK:
            process.reasons.append(f"calls: {process.collectors['python']}")
    elif process.collectors.get("python") == OK:
        _check_samples(process, timeline, end_ns)
    elif "python" not in fields and mode != "off":
        process.collectors.setdefault("python", "its recording ended before its collectors had started")
    if process.collectors.get("ops", OK) not in (OK, *OPS_NOTHING_TO_RECORD):
        process.reasons.append(f"operators: {process.collectors['ops']}")
    process.gpu = describe_gpu(fields, timeline.gpu.has_unmatched_graphs, worker in observed.alive)
    if (launched_ns := timeline.gpu.first_unfinished_ns()) is not None:
        process.gpu.unknown_ns = max(end_ns - max(launched_ns, start_ns), 0)
    process.collectors |= {"gpu": process.gpu.state} if process.gpu.state else {}
    process.reasons += process.gpu.reasons
    process.dropped += process.gpu.dropped
    if timeline.overruns:
        process.reasons.append(f"{timeline.overruns} of its forks went ahead past the fork deadline")
    return end_ns


def _describe_thinning(process: ProcessResult, timeline: Timeline, start_ns: int) -> None:
    if coarse := timeline.samples.coarse:
        process.coarse = coarse.until_ns - start_ns, coarse.period_ns
    # Those from before the window, where workers join early, would not have been in the trace.
    if (events := timeline.left_out.events) and timeline.left_out.until_ns > start_ns:
        process.left_out = timeline.left_out.until_ns - start_ns, events
    if (folded := timeline.fields.get("folded", "")).isdecimal():
        process.folded = int(folded)
        process.reasons.append(f"it stands for {process.folded:,} workers that ran one after another")


def _check_samples(process: ProcessResult, timeline: Timeline, end_ns: int) -> None:
    decoder, rate_hz = timeline.decoder, float(timeline.fields.get("rate", 1))
    decoder.finish(sampled_until(decoder, end_ns))
    if "folded" in timeline.fields:  # the last of its workers, or all, may have ended before a first sample
        end_ns = min(end_ns, max(decoder.latest_ns, timeline.first_ns))
    process.reasons += sample_shortfalls(decoder, timeline.first_ns, end_ns, rate_hz)
    if decoder.fault:
        process.collectors["python"] = decoder.fault
    elif not decoder.latest_ns:
        process.collectors["python"] = "its recording ended before the first sample"
