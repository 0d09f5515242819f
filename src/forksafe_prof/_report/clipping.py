"""From a job to a stretch of it, which is a job too. `whole` leads back from each part to the uncut one."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, takewhile
from typing import Any

from forksafe_prof._formats.conventions import MEMORY_COUNTERS, PROPORTIONAL
from forksafe_prof._report import intervals, model
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Coarse, Device, Job, LeftOut, Process, Thread, Totals
from forksafe_prof._report.rows import Row, Rows

_TIMED = (
    *(model.UNFINISHED_STEPS, model.STEP_NUMBERS, model.BATCH_WAITS, model.BATCHES, model.COLLECTIVES),
    *(model.COLLECTIONS, model.FORKS, model.COMPILING, model.COMPILE_SUBMITS, model.COMPILE_TASKS),
    *(model.COMPILERS, model.SAVES, model.SPANS),
)
# Sums over a whole recording. The first kind is taken to have had one rate throughout.
_SCALED = ("other_cpu_us", "throttled_us", "cpu_us")
_UNKNOWN = ("cut_us", "torn_us")


def clip(job: Job, window: Interval, own_windows: Mapping[Process, Interval] | None = None) -> Job:
    """A process in `own_windows` gets that part of the window. Those that were not alive are absent."""
    windows = {process: (own_windows or {}).get(process, window) for process in job.processes}
    clipped = {
        process: _process(process, max(start, process.start_ns), min(end, process.end_ns))
        for process, (start, end) in windows.items()
        if max(start, process.start_ns) < min(end, process.end_ns)
    }
    # One that never recorded may have been alive at any time, and the report must say that it is missing.
    clipped |= {p: replace(p, parent=None, children=[]) for p in job.processes if not p.life_ns and p.facts}
    for process, part in clipped.items():
        above = process.parent
        while above and above not in clipped:
            above = above.parent
        if above:
            part.parent = clipped[above]
            part.parent.children.append(part)
    devices = (
        _device(job, it, clipped[it.owner], *windows[it.owner])
        if it.owner
        else _device(job, it, None, *window)
        for it in job.devices
        if not it.owner or it.owner in clipped
    )
    return replace(
        job,
        processes=list(clipped.values()),
        devices=list(filter(None, devices)),
        start_ns=window[0],
        end_ns=window[1],
        whole=job.whole or job,
    )


def _cut(rows: Iterable[Row], start: int, end: int) -> Iterator[Row]:
    """The rows may overlap."""
    for row in takewhile(lambda row: row[0] < end, rows):
        if row[0] >= start and row[1] <= end:
            yield row
        elif row[1] > start:
            yield max(row[0], start), min(row[1], end), *row[2:]


def _process(process: Process, start: int, end: int) -> Process:
    store = process.store
    kinds = {kind: Rows(store, _cut(process.rows(kind), start, end)) for kind in _TIMED}
    # As in a timed capture, a step that the end cuts is unfinished, and one that the start cuts is none.
    kinds[model.STEPS] = Rows(store)
    for began, ended in takewhile(lambda row: row[0] < end, process.rows(model.STEPS)):
        if ended > end:
            kinds[model.UNFINISHED_STEPS].add((max(began, start), end))
        elif began >= start:
            kinds[model.STEPS].add((began, ended))
    for counter in (model.CPU, *MEMORY_COUNTERS):
        kinds[counter] = Rows(store, _readings(process, counter, start, end))
    kinds[model.SOURCES] = Rows(store, process.rows(model.SOURCES))
    coarse = process.coarse
    if coarse:
        coarse = Coarse(max(coarse.start_ns, start), min(coarse.end_ns, end), coarse.period_ns)

    def threads(found: list[Thread]) -> list[Thread]:
        parts = (_thread(thread, process, start, end) for thread in found)
        return [part for part in parts if part]

    return replace(
        process,
        facts=_facts(process, start, end),
        start_ns=start,
        end_ns=end,
        parent=None,
        children=[],
        threads=threads(process.threads),
        native_threads=threads(process.native_threads),
        kinds={kind: rows for kind, rows in kinds.items() if rows},
        activity={tid: Rows(store, _slices(rows, start, end)) for tid, rows in process.activity.items()},
        coarse=coarse if coarse and coarse.start_ns < coarse.end_ns else None,
        left_out=[part for lost in process.left_out for part in _left_out(lost, start, end)],
        whole=process.whole or process,
    )


def _facts(process: Process, start: int, end: int) -> dict[str, Any]:
    facts = dict(process.facts)
    if end - start == process.life_ns:
        return facts
    for key in _UNKNOWN:
        facts.pop(key, None)
    for key in _SCALED:
        if isinstance(us := facts.get(key), int | float) and 0 <= us < 1e15:
            facts[key] = us * (end - start) / process.life_ns
    if process.count > 1:
        facts["folded"] = max(round(process.count * (end - start) / process.life_ns), 2)
    if start > process.start_ns:
        facts.pop("new", None)
    if end < process.end_ns:
        facts.pop("returned", None)
        if facts.get("outcome") == "exited":
            facts["outcome"] = "traced"
    return facts


def _readings(process: Process, counter: str, start: int, end: int) -> Iterator[Row]:
    """A value holds until the next."""
    before = last = None
    for row in process.rows(counter):
        if row[0] < start:
            before = last = row
            continue
        if before and row[0] > start:
            yield start, before[1]
        before = None
        if row[0] > end:
            if last and counter == model.CPU:  # a rate counts only up to a later reading
                yield end, last[1]
            return
        last = row
        yield row
    # This size is no longer read once a process is large, so its last value may be long out of date.
    if before and counter != PROPORTIONAL:
        yield start, before[1]


def _slices(rows: Rows, start: int, end: int) -> Iterator[Row]:
    """They are numbered anew, so that a caller stays before a callee that is cut to the same times."""
    for order, row in enumerate(takewhile(lambda row: row[0] < end, rows)):
        if row[0] >= start or -row[1] > start:
            yield max(row[0], start), max(row[1], -end), order, *row[3:]


def _thread(thread: Thread, process: Process, start: int, end: int) -> Thread | None:
    """The first thread stays even with no stack, or another would be taken for it."""
    store = process.store
    segments = Rows(store, thread.within([(start, end)]))
    states = Rows(store, _states(thread, start, end)) if thread.states else ()
    totals = _totals(thread, process, start, end)
    if not (segments or states or totals or thread in process.threads[:1]):
        return None
    marks = thread.stacks.marks_of(row[2] for row in segments)
    if totals:
        marks |= thread.stacks.marks_of(row[0] for row in totals.rows)
    share = intervals.length(segments) / max(intervals.length(thread.segments), 1) if thread.count > 1 else 1
    count, whole = max(round(thread.count * share), min(thread.count, 2)), thread.whole or thread
    return replace(
        thread, segments=segments, states=states, totals=totals, marks=marks, count=count, whole=whole
    )


def _totals(thread: Thread, process: Process, start: int, end: int) -> Totals | None:
    """They cannot be divided. But after the blurred stretch its state is known, and can be taken off."""
    totals, blurred = thread.totals, process.blurred
    if not (totals and blurred and start <= blurred.start_ns and blurred.end_ns <= end):
        return None
    if totals.until_ns <= end:
        return totals
    later = (
        (row[2], row[model.LINE_STACK], row[model.WAIT], row[0] - row[1], -row[3], -row[5])
        for row in _states(thread, end, totals.until_ns)
    )
    return Totals(end, Rows(process.store, chain(totals.rows, later)))


def _states(thread: Thread, start: int, end: int) -> Iterator[Row]:
    for since, until, row in intervals.pieces(thread.states, [(start, end)]):
        if until - since == row[1] - row[0]:
            yield row
            continue
        stack, cpu_ns, lines, native_ns, *more, woke_ns = row[2:]
        cpu_ns, native_ns = (ns * (until - since) // (row[1] - row[0]) for ns in (cpu_ns, native_ns))
        yield since, until, stack, cpu_ns, lines, native_ns, *more, min(max(woke_ns, since), until)


def _left_out(lost: LeftOut, start: int, end: int) -> Iterator[LeftOut]:
    """The trace does not say when they were, so a part of their stretch gets its share."""
    since, until = max(lost.start_ns, start), min(lost.end_ns, end)
    if since < until:
        share = (until - since) / (lost.end_ns - lost.start_ns)
        events, total_ns = round(lost.events * share), round(lost.total_ns * share)
        yield lost._replace(start_ns=since, end_ns=until, events=events, total_ns=total_ns)


def _device(job: Job, device: Device, owner: Process | None, start: int, end: int) -> Device | None:
    """A GPU that ran nothing in the stretch stays, if it did before and after."""
    first_ns, last_ns = device.active or intervals.extent(device.work) or (0, 0)
    if first_ns >= end or last_ns <= start:
        return None
    work = Rows(job.store, _cut(device.work, start, end))
    return replace(device, owner=owner, work=work, active=(max(first_ns, start), min(last_ns, end)))
