"""Sorts the events of one file into the rows of its processes and devices, in one pass."""

import re
from collections import defaultdict
from typing import Any

from forksafe_prof._base.errors import FormatError
from forksafe_prof._formats import records
from forksafe_prof._formats.conventions import (
    BEGAN_EARLIER,
    CALL_CATEGORIES,
    COARSE_SAMPLES,
    EXTERNAL_ID,
    MEMORY_COUNTERS,
    NATIVE_STATE,
    OPERATOR_CATEGORIES,
    PYTHON_SAMPLE,
    PYTHON_STATE,
    SAMPLE_TOTALS,
    SHARED_ROW,
    SOURCE_FILE,
    SPAN_CATEGORY,
    STACKS,
    UNFINISHED,
    WORK_CATEGORIES,
)
from forksafe_prof._formats.reading import TraceFile
from forksafe_prof._formats.records import Record
from forksafe_prof._formats.sink import Event
from forksafe_prof._report import contents, frames, model
from forksafe_prof._report.contents import Id, PidContents, Tracks
from forksafe_prof._report.model import Process
from forksafe_prof._report.rows import Row, Rows, Store
from forksafe_prof._report.spans import Spans
from forksafe_prof._report.stack_table import LONGEST_US, Nodes, StackTable, UnusableTableError
from forksafe_prof._report.stacks import NO_CLOCK, Stacks
from forksafe_prof._spool.sample import WAITS

_MOST_OPEN = 100_000
_MOST_LAUNCHES = 10_000
_LONGEST_TEXT = 20_000  # of a path, or of a stack's lines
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


class EventReader:
    def __init__(
        self,
        store: Store,
        stacks: Stacks,
        line_stacks: Stacks,
        tracks: Tracks,
        shift_ns: int,
        uses_tables: bool,
    ) -> None:
        self.seen: dict[Id, PidContents] = {}
        self._store = store
        self._stacks = stacks
        self._line_stacks = line_stacks
        self._tracks = tracks
        self._shift_ns = shift_ns
        self._nodes = Nodes(stacks, line_stacks) if uses_tables else None
        self._tables: dict[Id, StackTable] = {}
        self._unwanted: set[tuple[str, Id]] = set()
        self._kinds: dict[int, str | None] = {}
        self._open: dict[tuple[Id, Id], list[tuple[int, Record]]] = {}
        self._open_count = 0

    def take(self, trace: TraceFile) -> None:
        first, tables, self._unwanted = 0, self._tables, trace.unwanted
        trace.unwanted.clear()
        for batch in map(records.of, trace.batches()):
            spans: defaultdict[Id, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
            for index, event in enumerate(batch):
                if event.ph != "X":
                    self._on_other_event(event, first + index)
                elif event.cat == SPAN_CATEGORY:
                    spans[event.pid][event.name].append(index)
                elif event.cat != PYTHON_SAMPLE or event.pid not in tables:
                    self._on_slice(event, first + index)
            for by_name in spans.values():
                for indexes in by_name.values():
                    self._on_spans([batch[index] for index in indexes], first, indexes)
            first += len(batch)

    def _on_other_event(self, event: Record, order: int) -> None:
        phase, name = event.ph, event.name
        if phase == "C" and (name == model.CPU or name in MEMORY_COUNTERS):
            if (value := _as_reading(event.args.get("value"))) is not None:
                self._of(event).process.add(name, (self._start_of(event), value))
        elif phase == "i" and name.startswith("submit compile job "):
            self._of(event).process.add(model.COMPILE_SUBMITS, (self._start_of(event),) * 2)
        elif phase == "M":
            self._on_metadata(event)
        elif phase in ("B", "E"):
            self._on_begin_or_end(event, order)

    def _start_of(self, event: Record) -> int:
        return round(event.ts * 1000) + self._shift_ns

    def _times_of(self, event: Record) -> tuple[int, int]:
        start = self._start_of(event)
        return start, start + round(event.dur * 1000)

    def _of(self, event: Record) -> PidContents:
        seen = self.seen.get(event.pid)
        if seen is None:
            self._tracks.count()
            seen = self.seen[event.pid] = PidContents(Process(event.pid, self._store))
        return seen

    def _on_metadata(self, event: Record) -> None:
        seen, args = self._of(event), event.args
        name = str(args.get("name", ""))[:1024].strip()
        if event.name == "process_name":
            seen.name = name
        elif event.name == "process_labels":
            seen.label = str(args.get("labels", ""))[:64]
        elif event.name == "thread_name":
            self._tracks.add(seen, contents.NAME, event.tid, (name,))
        elif event.name == SOURCE_FILE:
            file, sha256 = str(args.get("file"))[:_LONGEST_TEXT], str(args.get("sha256"))[:64]
            seen.process.add(model.SOURCES, (file, sha256), 1 + len(file) // _ROW_CHARACTERS)
        elif event.name == SHARED_ROW and type(threads := args.get("threads")) is int:
            if len(seen.shared_rows) < contents.MOST_TRACKS:
                seen.shared_rows[event.tid] = max(threads, 1)
        elif event.name == STACKS and self._nodes:
            if event.pid not in self._tables and seen.has_frames:
                raise UnusableTableError
            self._tables.setdefault(event.pid, StackTable(self._nodes)).define(args)
            self._unwanted.add((PYTHON_SAMPLE, event.pid))
        elif event.name == SAMPLE_TOTALS and self._nodes:
            for row in (self._tables.get(event.pid) or StackTable(self._nodes)).totals(args):
                self._tracks.add(seen, contents.TOTALS if row[0] else contents.NATIVE_TOTALS, event.tid, row)
                seen.process.has_cpu_clock = True

    def _on_begin_or_end(self, event: Record, order: int) -> None:
        track = event.pid, event.tid
        if event.ph == "B":
            if self._open_count >= _MOST_OPEN:
                raise FormatError(f"over {_MOST_OPEN:,} of its 'B' events have no 'E'")
            self._open.setdefault(track, []).append((order, event))
            self._open_count += 1
        elif begun := self._open.get(track):
            order, first = begun.pop()
            self._open_count -= 1
            if not begun:
                del self._open[track]
            first.dur = max(event.ts - first.ts, 0)
            if first.cat == SPAN_CATEGORY:
                self._on_spans([first], order, [0])
            else:
                self._on_slice(first, order)

    def _on_spans(self, spans: list[Record], first: int, indexes: list[int]) -> None:
        """They have one pid and one name. Their places in the file count from `first`."""
        seen, name = self._of(spans[0]), spans[0].name
        if name.startswith("ProfilerStep#"):
            for span, index in zip(spans, indexes, strict=True):
                self._on_slice(span, first + index)
            return
        if seen.spans is None:
            seen.spans = seen.process.kinds[model.SPANS] = Spans(self._store, self._shift_ns)
        number = self._stacks.number_of(name)
        seen.cover(*seen.spans.add_block(number, spans, first, indexes))
        if self._kind_of(number, name) or name.startswith("run "):
            for span in spans:
                self._on_known_span(seen.process, span, self._times_of(span))

    def _on_slice(self, event: Record, order: int) -> None:
        seen = self.seen.get(event.pid) or self._of(event)
        category, args = event.cat, event.args
        start = round(event.ts * 1000) + self._shift_ns
        end = start + round(event.dur * 1000)
        seen.cover(start, end)
        if category in (PYTHON_STATE, NATIVE_STATE):
            if end > start:
                self._on_state(seen, event, start, end)
        elif category == PYTHON_SAMPLE or category == "python_function":
            source = model.SAMPLES if category == PYTHON_SAMPLE else model.CALLS
            function = self._stacks.number_of(event.name, args.get("file"), _as_int(args.get("line")) or 0)
            clock, used = _as_int(args.get("cpu_start_us")), _as_int(args.get("cpu_us"))
            clocks = NO_CLOCK, NO_CLOCK
            if clock is not None and used is not None:
                clocks = clock * 1000, (clock + used) * 1000
                seen.process.has_cpu_clock = True
            seen.has_frames |= source == model.SAMPLES
            self._tracks.add(seen, source, event.tid, (start, -end, order, function, *clocks))
        elif details := self._on_other_slice(seen, event, start, end):
            row = start, -end, order, self._stacks.number_of(event.name), NO_CLOCK, NO_CLOCK, *details
            self._tracks.add(seen, model.OPERATORS, event.tid, row, 1 + ("Input Dims" in args))

    def _on_state(self, seen: PidContents, event: Record, start: int, end: int) -> None:
        args = event.args
        cpu_ns = _as_ns(args.get("cpu_us"))
        if cpu_ns and cpu_ns > end - start - 1000:  # the rest is only the rounding to microseconds
            cpu_ns = end - start
        rest = (
            _as_ns(args["native_us"]) if "native_us" in args else 0,
            _WAITS.get(str(args.get("wait")), "other"),
            str(args["subject"])[:_LONGEST_SUBJECT] if "subject" in args else "",
            "holds_gil" in args and _is_true(args["holds_gil"]),
            min(max(_as_int(args["tasks"]) or 0, 0), _MOST_TASKS) if "tasks" in args else 0,
            min(start + _as_ns(args["woke_us"]), end) if "woke_us" in args else start,
        )
        if event.cat == NATIVE_STATE:
            self._tracks.add(seen, contents.NATIVE_STATES, event.tid, (start, end, 0, cpu_ns, 0, *rest))
        elif table := self._tables.get(event.pid):
            if not (node := table.nodes.get(_as_int(args.get("stack")) or -1)):
                raise UnusableTableError
            seen.process.has_cpu_clock = True
            self._tracks.add(seen, contents.STATES, event.tid, (start, end, node[0], cpu_ns, node[1], *rest))
        else:
            seen.has_frames, lines = True, str(args.get("lines", ""))[:_LONGEST_TEXT]
            row = start, end, cpu_ns, lines, *rest
            self._tracks.add(seen, contents.UNPLACED, event.tid, row, 1 + len(lines) // _ROW_CHARACTERS)

    def _on_other_slice(self, seen: PidContents, event: Record, *times: int) -> Row:
        """Records a slice that is no Python frame.

        If it can serve as one where there are none, returns its last columns in `Process.activity`.
        """
        process, category, name, args = seen.process, event.cat, event.name, event.args
        if category in OPERATOR_CATEGORIES and not _RANGE.match(name):
            shapes = str(args["Input Dims"])[:_LONGEST_SHAPES] if "Input Dims" in args else ""
            return model.OPERATOR, _id_in(args, EXTERNAL_ID), shapes, self._caller_in(args)
        if category in WORK_CATEGORIES:
            device = str(args.get("device", args.get("inDevice", "")))[:20]
            if device not in seen.gpu_work:
                self._tracks.count()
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
                seen.step_tid = event.tid
        else:
            self._on_known_span(process, event, times)
            return (model.SPAN,)
        return ()

    def _caller_in(self, args: Event) -> int:
        """In older Kineto traces, an operator has the lines that called it, from the innermost."""
        if "Call stack" not in args:
            return 0
        callers = str(args["Call stack"])[:_LONGEST_TEXT].split(";")
        return self._line_stacks.stack_of(map(frames.from_kineto, filter(None, reversed(callers)))).number

    def _kind_of(self, number: int, name: str) -> str | None:
        if number not in self._kinds:
            self._kinds[number] = _BY_NAME.get(name) or _BY_MARK.get(self._stacks.functions[number].marks())
        return self._kinds[number]

    def _on_known_span(self, process: Process, event: Record, times: tuple[int, ...]) -> None:
        """Adds the rows that its name calls for, if any."""
        name, args = event.name, event.args
        number = self._stacks.number_of(name)
        if kind := self._kind_of(number, name):
            is_wait = kind == model.BATCH_WAITS
            loader = str(args.get("loader", ""))[:_LONGEST_SUBJECT]
            process.add(kind, (*times, str(event.tid), loader) if is_wait else times)
            if "#_SingleProcessDataLoaderIter" in name:  # Kineto has no range for the making of a batch
                process.add(model.BATCHES, times)
        elif name.startswith("run ") and "command" in args:
            process.add(model.COMPILERS, (*times, number))


def _note_thinning(process: Process, name: str, args: Event, start: int, end: int) -> None:
    if name == COARSE_SAMPLES:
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
    if type(microseconds) is int and 0 <= microseconds < LONGEST_US:
        return 1000 * microseconds
    return 1000 * min(max(_as_int(microseconds) or 0, 0), LONGEST_US)


def _id_in(args: Event, key: str) -> int:
    number = _as_int(args.get(key))
    return model.NO_ID if number is None else number


def _note_correlation(ids: set[int], args: Event) -> None:
    if len(ids) < _MOST_LAUNCHES and (number := _as_int(args.get("correlation"))) is not None:
        ids.add(number)
