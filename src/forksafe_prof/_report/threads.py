"""Makes the tracks of a process into its threads."""

from forksafe_prof._formats.conventions import FIRST_MADE_UP_ID
from forksafe_prof._report import contents, folding, kineto_steps, model
from forksafe_prof._report.contents import Id, PidContents, Tracks
from forksafe_prof._report.model import Process, Thread, Totals
from forksafe_prof._report.rows import Rows
from forksafe_prof._report.stacks import NO_CLOCK, Stacks
from forksafe_prof._report.states import StatePlacer, apart, segments_of

_OF_SAMPLES = (model.SAMPLES, contents.UNPLACED, contents.STATES, contents.TOTALS)
_OF_NATIVE = (contents.NATIVE_STATES, contents.NATIVE_TOTALS)


class ThreadMaker:
    def __init__(self, stacks: Stacks, line_stacks: Stacks, tracks: Tracks) -> None:
        self._stacks = stacks
        self._placer = StatePlacer(stacks, line_stacks)
        self._tracks = tracks

    def complete(self, seen: PidContents, gpu_work: list[Rows]) -> None:
        """Gives `seen.process` all that comes from its tracks. `gpu_work` is what it launched."""
        process = seen.process
        process.start_ns, process.end_ns = seen.start_ns or 0, seen.end_ns
        has_kineto_steps = seen.step_tid is not None and not _is_made_up(process, seen.step_tid)
        kinds = {kind for kind, _ in seen.tracks} | seen.kinds_in_crowd
        has_python = model.CALLS in kinds or not kinds.isdisjoint(_OF_SAMPLES)
        # Spans stand in for frames where there are none, and are what operators and GPU calls lie in.
        if seen.spans and (not has_python or model.OPERATORS in kinds or has_kineto_steps):
            kinds.add(model.OPERATORS)
            for start, end, number, tid, order in seen.spans.each():
                row = start, -end, order, number, NO_CLOCK, NO_CLOCK, model.SPAN
                self._tracks.add(seen, model.OPERATORS, tid, row)
        if seen.crowd is not None:
            folding.fold(seen, seen.crowd, self._tracks.count)

        if has_python:
            process.source = model.CALLS if model.CALLS in kinds else model.SAMPLES
        elif model.OPERATORS in kinds:
            process.source = model.OPERATORS
        process.has_cpu_clock &= process.source == model.SAMPLES
        process.activity = {str(tid): seen.tracks[model.OPERATORS, tid] for tid in seen.tids(model.OPERATORS)}
        named = _in_order(seen)
        process.thread_keys = _thread_keys(seen, named[0][0] if named else None)
        if has_kineto_steps:
            process.step_key = process.key_of(str(seen.step_tid))
            kineto_steps.mend(process, gpu_work)
        process.threads = [self._python_thread(seen, tid, name) for tid, name in named]
        for main in process.threads[:1]:  # each of the workers that are folded into it had one
            main.count = max(main.count, process.count)
        process.native_threads = [self._native_thread(seen, tid) for tid in seen.tids(*_OF_NATIVE)]
        seen.tracks, seen.thread_names, seen.crowd = {}, {}, None  # so that their memory is freed

    def _python_thread(self, seen: PidContents, tid: Id, name: str) -> Thread:
        process = seen.process
        thread = self._thread(seen, tid, name, process.has_cpu_clock)
        slices = seen.tracks.get((process.source, tid), ())
        if process.source == model.SAMPLES:
            if unplaced := seen.tracks.get((contents.UNPLACED, tid)):
                thread.states = apart(Rows(process.store, self._placer.place(slices, unplaced)))
            elif states := seen.tracks.get((contents.STATES, tid)):
                thread.states = apart(states)
            thread.totals = _totals(seen, contents.TOTALS, tid)
        thread.segments.extend(segments_of(thread.states) if thread.states else self._stacks.flatten(slices))
        thread.marks = self._stacks.marks_of(row[2] for row in thread.segments)
        if thread.totals:
            thread.marks |= self._stacks.marks_of(row[0] for row in thread.totals.rows)
        return thread

    def _native_thread(self, seen: PidContents, tid: Id) -> Thread:
        name = seen.thread_names.get(tid, f"thread {tid}").removesuffix(" native")
        thread = self._thread(seen, tid, name, has_cpu_clock=True)
        thread.states = seen.tracks.get((contents.NATIVE_STATES, tid), ())
        thread.totals = _totals(seen, contents.NATIVE_TOTALS, tid)
        return thread

    def _thread(self, seen: PidContents, tid: Id, name: str, has_cpu_clock: bool) -> Thread:
        name, count = seen.lanes.get(tid, (name, seen.shared_rows.get(tid, 1)))
        key = seen.process.key_of(str(tid))
        return Thread(name, self._stacks, Rows(seen.process.store), has_cpu_clock, key, count=count)


def _totals(seen: PidContents, kind: str, tid: Id) -> Totals | None:
    """They are of no use without the stretch that they stand for, which an edit may have taken away."""
    rows, coarse = seen.tracks.get((kind, tid)), seen.process.coarse
    return Totals(coarse.end_ns, rows) if rows and coarse else None


def _is_made_up(process: Process, tid: Id | None) -> bool:
    return bool(process.facts) and isinstance(tid, int) and tid >= FIRST_MADE_UP_ID


def _thread_keys(seen: PidContents, first: Id | None) -> dict[str, str]:
    process = seen.process
    if not process.facts:  # another tool gives a thread one row, and need not give the main one the pid
        return {str(process.pid if first is None else first): model.MAIN_THREAD}
    names = {str(tid): folding.TRACK_SUFFIX.sub("", name) for tid, name in seen.thread_names.items()}
    main = [str(process.facts.get("os_pid", process.pid))]
    if first is not None and process.source != model.OPERATORS and _is_made_up(process, first):
        main.append(str(first))
    aliases = {names[tid] for tid in main if tid in names}
    keys = {tid: model.MAIN_THREAD if name in aliases else name for tid, name in names.items()}
    return keys | dict.fromkeys(main, model.MAIN_THREAD)


def _in_order(seen: PidContents) -> list[tuple[Id, str]]:
    """The tid and name of each thread, the main one first. Its samples have the lowest made-up id."""
    process, source = seen.process, seen.process.source
    found = []
    for tid in seen.tids(*_OF_SAMPLES if source == model.SAMPLES else (source,)):
        name = seen.thread_names.get(tid, f"thread {tid}").removesuffix(f" {source}")
        is_main = name == model.MAIN_THREAD or tid in (process.pid, process.facts.get("os_pid"))
        rows = len(seen.tracks[source, tid]) if source == model.OPERATORS else 0
        found.append(((not is_main, tid in seen.lanes, -rows, len(str(tid)), str(tid)), tid, name))
    return [(tid, name) for _, tid, name in sorted(found, key=lambda item: item[0])]
