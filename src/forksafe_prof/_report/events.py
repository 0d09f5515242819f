"""Sorts the events of one file into the rows of its processes and devices, in one pass."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from forksafe_prof._base.errors import FormatError
from forksafe_prof._formats.conventions import (
    BEGAN_EARLIER,
    CALL_CATEGORIES,
    EXTERNAL_ID,
    MEMORY_COUNTERS,
    NATIVE_STATE,
    OPERATOR_CATEGORIES,
    PYTHON_SAMPLE,
    PYTHON_STATE,
    SOURCE_FILE,
    UNFINISHED,
    WORK_CATEGORIES,
)
from forksafe_prof._formats.sink import Event
from forksafe_prof._report import frames, model
from forksafe_prof._report.model import Process
from forksafe_prof._report.rows import Row, Rows, Store
from forksafe_prof._report.stacks import NO_CLOCK, Stacks
from forksafe_prof._spool.sample import WAITS

Id = int | str
MOST_TRACKS = 100_000
_MOST_OPEN = 100_000
_MOST_LAUNCHES = 10_000
_LONGEST_TEXT = 20_000  # of a path, or of a stack's lines
_LONGEST_US = 10**15
_LONGEST_SUBJECT = 200
_MOST_TASKS = 10**9
_ROW_CHARACTERS = 200  # this much text takes the memory of a row
_WAITS = {wait: wait for wait in WAITS}  # so that rows share these strings
_LONGEST_SHAPES = 200
# In older Kineto traces, these ranges have the operators' category.
_RANGE = re.compile(r"ProfilerStep#|Optimizer\.|enumerate\(DataLoader\)#|(gloo|nccl):")
_NOT_STACKS = frozenset(("handoff", "Trace", "overhead", "cuda_sync", "cuda_event"))
_NOT_STACKS |= {"gpu_user_annotation", "process"}
_BY_NAME = {"produce batch": model.BATCHES, "compile job": model.COMPILE_TASKS}
_BY_NAME["fsprof: save operators"] = model.SAVES
_BY_MARK = {
    frames.WAIT_FOR_BATCH: model.BATCH_WAITS,
    frames.COLLECTIVE: model.COLLECTIVES,
    frames.COMPILE: model.COMPILING,
}


@dataclass(eq=False)
class PidContents:
    """What the events of one pid hold."""

    process: Process
    start_ns: int | None = None
    end_ns: int = 0
    name: str = ""
    label: str = ""
    step_tid: Id | None = None
    thread_names: dict[Id, str] = field(default_factory=dict)
    slices: dict[tuple[str, Id], Rows] = field(default_factory=dict)  # by source and thread
    states: dict[Id, Rows] = field(default_factory=dict)  # by thread, as `StatePlacer.place` takes them
    native_states: dict[Id, Rows] = field(default_factory=dict)  # by thread, as `Thread.states`
    gpu_work: dict[str, Rows] = field(default_factory=dict)  # by device
    # Kineto's device rows do not say whose work they hold. A few correlation ids are enough to tell.
    launched: set[int] = field(default_factory=set)
    executed: set[int] = field(default_factory=set)


class EventReader:
    def __init__(self, store: Store, stacks: Stacks, line_stacks: Stacks, shift_ns: int) -> None:
        self.seen: dict[Id, PidContents] = {}
        self._store = store
        self._stacks = stacks
        self._line_stacks = line_stacks
        self._shift_ns = shift_ns
        self._tracks = 0
        self._kinds: dict[int, str | None] = {}
        self._open: dict[tuple[Id, Id], list[tuple[int, Event]]] = {}
        self._open_count = 0

    def take(self, events: Iterable[Event]) -> None:
        for order, event in enumerate(events):
            phase = event["ph"]
            if phase == "X":
                self._on_slice(event, order)
            elif phase == "C" and (event["name"] == model.CPU or event["name"] in MEMORY_COUNTERS):
                if (value := _as_reading(event.get("args", {}).get("value"))) is not None:
                    self._of(event).process.add(event["name"], (self._start_of(event), value))
            elif phase == "i" and event["name"].startswith("submit compile job "):
                self._of(event).process.add(model.COMPILE_SUBMITS, (self._start_of(event),) * 2)
            elif phase == "M":
                self._on_metadata(event)
            elif phase in ("B", "E"):
                self._on_begin_or_end(event, order)

    def _start_of(self, event: Event) -> int:
        return int(round(event["ts"] * 1000) + self._shift_ns)

    def _of(self, event: Event) -> PidContents:
        seen = self.seen.get(event["pid"])
        if seen is None:
            self._count_track()
            seen = self.seen[event["pid"]] = PidContents(Process(event["pid"], self._store))
        return seen

    def _count_track(self) -> None:
        self._tracks += 1
        if self._tracks > MOST_TRACKS:
            raise FormatError(
                f"it has over {MOST_TRACKS:,} processes and threads, which is the limit. "
                "Capture fewer, with --role or --pid, or for less time"
            )

    def _on_metadata(self, event: Event) -> None:
        seen, args = self._of(event), event.get("args", {})
        name = str(args.get("name", ""))[:1024].strip()
        if event["name"] == "process_name":
            seen.name = name
        elif event["name"] == "process_labels":
            seen.label = str(args.get("labels", ""))[:64]
        elif event["name"] == "thread_name" and len(seen.thread_names) < MOST_TRACKS:
            seen.thread_names[event["tid"]] = name
        elif event["name"] == SOURCE_FILE:
            file, sha256 = str(args.get("file"))[:_LONGEST_TEXT], str(args.get("sha256"))[:64]
            seen.process.add(model.SOURCES, (file, sha256), 1 + len(file) // _ROW_CHARACTERS)

    def _on_begin_or_end(self, event: Event, order: int) -> None:
        track = event["pid"], event["tid"]
        if event["ph"] == "B":
            if self._open_count >= _MOST_OPEN:
                raise FormatError(f"over {_MOST_OPEN:,} of its 'B' events have no 'E'")
            self._open.setdefault(track, []).append((order, event))
            self._open_count += 1
        elif begun := self._open.get(track):
            order, first = begun.pop()
            self._open_count -= 1
            if not begun:
                del self._open[track]
            self._on_slice(first | {"dur": event["ts"] - first["ts"]}, order)

    def _on_slice(self, event: Event, order: int) -> None:
        seen = self.seen.get(event["pid"]) or self._of(event)
        category, name, args = event.get("cat", ""), event["name"], event.get("args") or {}
        start = round(event["ts"] * 1000) + self._shift_ns
        end = start + max(round(event["dur"] * 1000), 0)
        if seen.start_ns is None:
            seen.start_ns, seen.end_ns = start, end
        if start < seen.start_ns:
            seen.start_ns = start
        if end > seen.end_ns:
            seen.end_ns = end

        clocks = NO_CLOCK, NO_CLOCK
        details: Row = ()
        if category == PYTHON_SAMPLE or category == "python_function":
            source = model.SAMPLES if category == PYTHON_SAMPLE else model.CALLS
            function = self._stacks.number_of(name, args.get("file"), _as_int(args.get("line")) or 0)
            clock, used = _as_int(args.get("cpu_start_us")), _as_int(args.get("cpu_us"))
            if clock is not None and used is not None:
                clocks = clock * 1000, (clock + used) * 1000
                seen.process.has_cpu_clock = True
        elif category in (PYTHON_STATE, NATIVE_STATE):
            self._on_state(seen, event["tid"], category == NATIVE_STATE, args, start, end)
            return
        elif details := self._on_other_slice(seen, event, category, args, start, end):
            source, function = model.OPERATORS, self._stacks.number_of(name)
        else:
            return
        rows = seen.slices.get((source, event["tid"]))
        if rows is None:
            self._count_track()
            rows = seen.slices[source, event["tid"]] = Rows(self._store)
        rows.add((start, -end, order, function, *clocks, *details), 1 + ("Input Dims" in args))

    def _on_state(
        self, seen: PidContents, tid: Id, is_native: bool, args: Event, start: int, end: int
    ) -> None:
        if end == start:
            return
        by_thread = seen.native_states if is_native else seen.states
        if (rows := by_thread.get(tid)) is None:
            if is_native or (model.SAMPLES, tid) not in seen.slices:
                self._count_track()
                if not is_native:
                    seen.slices[model.SAMPLES, tid] = Rows(self._store)
            rows = by_thread[tid] = Rows(self._store)
        cpu_ns = _as_ns(args.get("cpu_us"))
        if cpu_ns and cpu_ns > end - start - 1000:  # the rest is only the rounding to microseconds
            cpu_ns = end - start
        lines = str(args.get("lines", ""))[:_LONGEST_TEXT]
        wait = _WAITS.get(str(args.get("wait")), "other")
        subject = str(args.get("subject", ""))[:_LONGEST_SUBJECT]
        tasks = min(max(_as_int(args.get("tasks")) or 0, 0), _MOST_TASKS)
        woke_ns = min(start + _as_ns(args.get("woke_us")), end)
        rest = _as_ns(args.get("native_us")), wait, subject, _is_true(args.get("holds_gil")), tasks, woke_ns
        row = (start, end, 0, cpu_ns, 0, *rest) if is_native else (start, end, cpu_ns, lines, *rest)
        rows.add(row, 1 + len(lines) // _ROW_CHARACTERS)

    def _on_other_slice(
        self, seen: PidContents, event: Event, category: str, args: Event, *times: int
    ) -> Row:
        """Records a slice that is no Python frame.

        If it can serve as one where there are none, returns its last columns in `Process.activity`.
        """
        process, name = seen.process, event["name"]
        if category in OPERATOR_CATEGORIES and not _RANGE.match(name):
            shapes = str(args["Input Dims"])[:_LONGEST_SHAPES] if "Input Dims" in args else ""
            return model.OPERATOR, _id_in(args, EXTERNAL_ID), shapes, self._caller_in(args)
        if category in WORK_CATEGORIES:
            device = str(args.get("device", args.get("inDevice", "")))[:20]
            if device not in seen.gpu_work:
                self._count_track()
                seen.gpu_work[device] = Rows(self._store)
            is_collective = name[:4].lower() in ("nccl", "rccl") or "Collective name" in args
            is_copy = "mem" in category.lower() or name == "dma_request"
            facts = is_collective, _id_in(args, "correlation"), is_copy
            seen.gpu_work[device].add((*times, self._stacks.number_of(name), *facts))
            _note_correlation(seen.executed, args)
        elif category in CALL_CATEGORIES:
            _note_correlation(seen.launched, args)
            return model.GPU_CALL, _id_in(args, EXTERNAL_ID), _id_in(args, "correlation")
        elif category == "gc":
            counts = (_as_int(args.get(key)) or 0 for key in ("generation", "collected"))
            process.add(model.COLLECTIONS, (*times, *counts, str(_as_int(args.get("thread")))))
        elif category == "fork":
            process.add(model.FORKS, times)
        elif category == "fsprof":
            _note_thinning(process, name, args, *times)
        elif category in _NOT_STACKS:
            process.is_python = process.is_python and category != "process"
        elif name.startswith("ProfilerStep#"):
            if (number := _as_int(name.partition("#")[2])) is not None:
                process.add(model.STEP_NUMBERS, (*times, number))
            if _is_true(args.get(UNFINISHED)):
                process.add(model.UNFINISHED_STEPS, times)
            elif not _is_true(args.get(BEGAN_EARLIER)):
                process.add(model.STEPS, times)
                seen.step_tid = event["tid"]
        else:
            self._on_span(process, event, args, times)
            return (model.SPAN,)
        return ()

    def _caller_in(self, args: Event) -> int:
        """In older Kineto traces, an operator has the lines that called it, from the innermost."""
        if "Call stack" not in args:
            return 0
        callers = str(args["Call stack"])[:_LONGEST_TEXT].split(";")
        return self._line_stacks.stack_of(map(frames.from_kineto, filter(None, reversed(callers)))).number

    def _on_span(self, process: Process, event: Event, args: Event, times: tuple[int, ...]) -> None:
        name = event["name"]
        number = self._stacks.number_of(name)
        if number not in self._kinds:
            self._kinds[number] = _BY_NAME.get(name) or _BY_MARK.get(self._stacks.functions[number].marks())
        if kind := self._kinds[number]:
            is_wait = kind == model.BATCH_WAITS
            loader = str(args.get("loader", ""))[:_LONGEST_SUBJECT]
            process.add(kind, (*times, str(event["tid"]), loader) if is_wait else times)
            if "#_SingleProcessDataLoaderIter" in name:  # Kineto has no range for the making of a batch
                process.add(model.BATCHES, times)
        elif name.startswith("run ") and "command" in args:
            process.add(model.COMPILERS, (*times, number))
        if event.get("cat") == "user_annotation":
            process.add(model.SPANS, (*times, number, str(event["tid"])))


def _note_thinning(process: Process, name: str, args: Event, start: int, end: int) -> None:
    if name == "coarse samples":
        # A process has one for each generation of its spool.
        known = process.coarse or model.Coarse(start, end, 0)
        period_ns = max(known.period_ns, _as_ns(args.get("period_us")), 1000)
        process.coarse = model.Coarse(min(known.start_ns, start), max(known.end_ns, end), period_ns)
    elif name.startswith("left out: "):
        category, lost = (str(args.get(key, ""))[:_LONGEST_TEXT] for key in ("cat", "name"))
        count = max(_as_int(args.get("count")) or 0, 0)
        lengths = (round(1000 * (_as_reading(args.get(key)) or 0)) for key in ("total_us", "shorter_than_us"))
        process.left_out.append(model.LeftOut(start, end, category, lost, count, *lengths))


def _as_int(value: Any) -> int | None:
    """A tool that rewrote the file may have made 12 into 12.0 or "12"."""
    if value is None or type(value) is int:
        return value
    try:
        return int(float(value))
    except (TypeError, ValueError, OverflowError):
        return None


def _as_reading(value: Any) -> float | None:
    try:
        number = value if type(value) is int else float(value)
    except (TypeError, ValueError):
        return None
    return number if 0 <= number < 1e15 else None


def _is_true(value: Any) -> bool:
    """A tool that rewrote the file may have put true and false in quotes."""
    return value is True or (bool(value) and str(value).lower() in ("true", "1"))


def _as_ns(microseconds: Any) -> int:
    return 1000 * min(max(_as_int(microseconds) or 0, 0), _LONGEST_US)


def _id_in(args: Event, key: str) -> int:
    number = _as_int(args.get(key))
    return model.NO_ID if number is None else number


def _note_correlation(ids: set[int], args: Event) -> None:
    if len(ids) < _MOST_LAUNCHES and (number := _as_int(args.get("correlation"))) is not None:
        ids.add(number)
