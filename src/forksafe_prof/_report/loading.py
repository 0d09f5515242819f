"""Reads trace files into a Job, in bounded memory."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from forksafe_prof._base.errors import FormatError
from forksafe_prof._formats.conventions import FIRST_MADE_UP_ID, TRACE_VERSION
from forksafe_prof._formats.reading import TraceFile, open_trace
from forksafe_prof._formats.sink import Event
from forksafe_prof._report import intervals, kineto_steps, model
from forksafe_prof._report.events import EventReader, Id, PidContents
from forksafe_prof._report.model import Device, Job, Process, Thread
from forksafe_prof._report.rows import HELD_ROWS, Rows, Store
from forksafe_prof._report.stacks import Stacks
from forksafe_prof._report.states import StatePlacer, segments_of

LoadProgress = Callable[[str, float], object]  # a stage, and how much of it is done; it may raise to give up
# What the export adds to a thread's name, for each of the extra rows that it gives that thread.
_ROW_SUFFIX = re.compile(r" (samples|native|calls|task \d+|overlap \d+|operators( \d+)?)$")


@contextlib.contextmanager
def open_job(
    paths: Sequence[str], progress: LoadProgress = lambda stage, done: None, held_rows: int = HELD_ROWS
) -> Iterator[Job]:
    """Several files are taken as parts of one job, on one clock."""
    with contextlib.closing(Store(held_rows)) as store:
        loader = _Loader(store, progress)
        for index, path in enumerate(paths):
            loader.read(path, index, len(paths))
        job = loader.finish(list(paths))
        store.on_work = lambda: progress("analysing", 1)
        yield job


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _id(value: object) -> Id:
    text = str(value)
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 20 else text


def _base_ns(top: Event, default: int) -> int:
    base_ns = top.get("baseTimeNanoseconds")
    return base_ns if type(base_ns) is int else default


class _Loader:
    def __init__(self, store: Store, progress: LoadProgress) -> None:
        self._store = store
        self._progress = progress
        self._stacks, self._line_stacks = Stacks(), Stacks()
        self._base_ns: int | None = None
        self._seen: list[PidContents] = []
        self._absent: dict[tuple[str, Id], Process] = {}
        self._parents: dict[Process, tuple[dict[Id, PidContents], Id]] = {}
        self._devices: list[Device] = []
        self._hosts: list[dict[str, Any]] = []

    def read(self, path: str, index: int, count: int) -> None:
        stage = f"reading {os.path.basename(path)}"
        with open_trace(path, lambda done, size: self._show(stage, index, count, done, size)) as trace:
            try:
                self._describe(self._read_events(trace), trace.top)
            except FormatError as error:
                text = str(error)
                raise FormatError(text if path in text else f"cannot read {path}: {text}") from None

    def _read_events(self, trace: TraceFile) -> dict[Id, PidContents]:
        """Reads a file, with its times moved to the first file's clock.

        Some versions of Kineto put the base time after the events. The files of a job nearly always share
        theirs, so a file is read again only if it turns out to have another.
        """

        def take(shift_ns: int) -> dict[Id, PidContents]:
            reader = EventReader(self._store, self._stacks, self._line_stacks, shift_ns)
            reader.take(trace.events())
            return reader.seen

        if self._base_ns is None:
            seen = take(0)
            self._base_ns = _base_ns(trace.top, 0)
            return seen
        guess_ns = _base_ns(trace.top, self._base_ns)
        seen = take(guess_ns - self._base_ns)
        base_ns = _base_ns(trace.top, 0)
        return seen if base_ns == guess_ns else take(base_ns - self._base_ns)

    def _show(self, stage: str, index: int, count: int, done: int, size: int) -> None:
        self._progress(stage, (index + (done / size if size else 0)) / count)

    def _describe(self, by_pid: dict[Id, PidContents], top: Event) -> None:
        ours = top["fsprof"] if isinstance(top.get("fsprof"), dict) else {}
        if type(version := ours.get("version")) is int and version > TRACE_VERSION:
            raise FormatError(f"it is of version {version}, which needs a newer forksafe-prof")
        if not ours and all(seen.start_ns is None for seen in by_pid.values()):
            raise FormatError("it holds no timed events")
        self._hosts += [host for host in _objects(ours.get("hosts")) if host not in self._hosts]
        for seen in by_pid.values():
            seen.process.host, seen.process.role = str(top.get("host_name", "")), seen.name
        for facts in _objects(ours.get("processes")) + _objects(ours.get("programs")):
            pid = _id(facts.get("pid"))
            found = by_pid.get(pid)
            process = found.process if found else Process(pid, self._store)
            process.facts, process.host = facts, str(facts.get("host") or top.get("host_name", ""))
            process.role = str(facts.get("role") or facts.get("name") or facts.get("command") or pid)[:1024]
            if not found or found.start_ns is None:
                process = self._absent.setdefault((process.host, pid), process)
            self._parents[process] = by_pid, _id(facts.get("ppid"))

        timed = [seen for seen in by_pid.values() if seen.start_ns is not None]
        working = [s for s in timed if s.process.facts or s.slices or s.process.kinds]
        rank = info.get("rank") if isinstance(info := top.get("distributedInfo"), dict) else None
        for seen in working:
            if not ours and len(working) == 1 and type(rank) is int:
                seen.process.role = f"rank {rank}"
            seen.process.role = seen.process.role or f"process {seen.process.pid}"
        self._seen += working
        named: dict[str, list[PidContents]] = {}
        for seen in working:
            named.setdefault(seen.name or seen.process.role, []).append(seen)
        for seen in timed:
            if seen.gpu_work:  # our device rows are named after their process
                self._add_devices(seen, named.get(seen.name.rpartition(" / GPU ")[0], working))

    def _add_devices(self, seen: PidContents, candidates: list[PidContents]) -> None:
        if seen.launched:
            candidates = [seen]
        elif launchers := [other for other in candidates if other.launched]:
            shared = {other: len(other.launched & seen.executed) for other in launchers}
            most = max(shared.values())
            candidates = [other for other in launchers if shared[other] == most]
        owner = candidates[0].process if len(candidates) == 1 else None
        uuids = owner.facts.get("gpu_uuids") if owner else None
        for device, work in seen.gpu_work.items():
            name = f"GPU {device}" if device else seen.label or f"GPU {seen.process.pid}"
            uuid = uuids.get(device) if isinstance(uuids, dict) else None
            self._devices.append(Device(name, owner, work, uuid if isinstance(uuid, str) else ""))
            for candidate in candidates:
                _note_losses(self._devices[-1], candidate)

    def finish(self, files: list[str]) -> Job:
        total, done = sum(len(rows) for seen in self._seen for rows in seen.slices.values()), 0.0
        self._store.on_work = lambda: self._progress("sorting", min(done / max(total, 1), 1))
        placer = StatePlacer(self._stacks, self._line_stacks)
        for seen in self._seen:
            process = seen.process
            process.start_ns, process.end_ns = seen.start_ns or 0, seen.end_ns
            sources = {source for source, _ in seen.slices}
            process.source = next(
                (s for s in (model.CALLS, model.SAMPLES, model.OPERATORS) if s in sources), ""
            )
            process.has_cpu_clock &= process.source == model.SAMPLES
            process.activity = {
                str(tid): rows for (source, tid), rows in seen.slices.items() if source == model.OPERATORS
            }
            threads = _threads(seen)
            process.thread_keys = _thread_keys(seen, threads[0][0] if threads else None)
            if seen.step_tid is not None and not _is_made_up(process, seen.step_tid):
                process.step_key = process.key_of(str(seen.step_tid))
                kineto_steps.mend(process, [d.work for d in self._devices if d.owner is process])
            for tid, name, slices in threads:
                key = process.key_of(str(tid))
                thread = Thread(name, self._stacks, Rows(self._store), process.has_cpu_clock, key)
                process.threads.append(thread)
                if process.source == model.SAMPLES and tid in seen.states:
                    thread.states = Rows(self._store, placer.place(slices, seen.states[tid]))
                for segment in segments_of(thread.states) if thread.states else self._stacks.flatten(slices):
                    thread.segments.add(segment)
                    thread.marks |= self._stacks.all[segment[2]].marks
                    done += 0.5  # a slice makes up to two segments
            for tid, states in seen.native_states.items():
                name = seen.thread_names.get(tid, f"thread {tid}").removesuffix(" native")
                key = process.key_of(str(tid))
                process.native_threads.append(
                    Thread(name, self._stacks, Rows(self._store), True, key, 0, states)
                )
        timed = sorted((seen.process for seen in self._seen), key=lambda process: process.start_ns)
        processes = timed + list(self._absent.values())
        self._link(processes)
        _find_shared(self._devices, self._store)
        edges = [(process.start_ns, process.end_ns) for process in timed]
        edges += filter(None, (intervals.extent(device.work) for device in self._devices))
        start_ns, end_ns = min((e[0] for e in edges), default=0), max((e[1] for e in edges), default=0)
        return Job(
            files,
            self._stacks,
            self._line_stacks,
            processes,
            self._devices,
            self._hosts,
            start_ns,
            end_ns,
            self._store,
        )

    def _link(self, processes: list[Process]) -> None:
        anywhere = {(process.host, process.pid): process for process in processes}
        for process in processes:
            by_pid, ppid = self._parents.get(process, ({}, ""))
            parent = by_pid[ppid].process if ppid in by_pid else anywhere.get((process.host, ppid))
            ancestor = parent
            while ancestor and ancestor is not process:  # reused pids can make a loop
                ancestor = ancestor.parent
            if parent and not ancestor and parent.role:
                process.parent = parent
                parent.children.append(process)


def _note_losses(device: Device, seen: PidContents) -> None:
    facts = seen.process.facts
    if facts.get("gpu_lost"):
        device.known_until_ns = -(2**80)
    elif isinstance(unknown_us := facts.get("gpu_unknown_us"), int | float) and 0 < unknown_us < 1e15:
        device.known_until_ns = min(device.known_until_ns, seen.end_ns - round(1000 * unknown_us))


def _find_shared(devices: list[Device], store: Store) -> None:
    """Sets `shared` on the devices that are one physical GPU."""
    by_uuid: dict[str, list[Device]] = {}
    for device in devices:
        by_uuid.setdefault(device.uuid, []).append(device)
    _guess_shared(by_uuid.pop("", []), store)
    for group in by_uuid.values():
        if len(group) > 1:
            busy = Rows(store, intervals.union(*(device.work for device in group)))
            _share(group, busy)


def _share(group: list[Device], busy: Rows) -> None:
    known_until_ns = min(device.known_until_ns for device in group)
    for device in group:
        device.shared, device.known_until_ns = busy, known_until_ns


def _guess_shared(devices: list[Device], store: Store) -> None:
    """For traces with no UUIDs, such as Kineto's.

    The number is not enough: under CUDA_VISIBLE_DEVICES each process can have its own GPU 0. But processes on
    one GPU take turns, so their work overlaps far less than it would by chance. The stages of a pipeline take
    turns too; they are told apart by their collective kernels, since NCCL allows only one rank on a GPU.
    """
    by_name: dict[tuple[str, str], list[Device]] = {}
    for device in devices:
        if device.owner:
            by_name.setdefault((device.owner.host, device.name), []).append(device)
    for group in by_name.values():
        if len(group) < 2 or any(row[3] for device in group for row in device.work):
            continue
        busy = Rows(store, intervals.union(*(device.work for device in group)))
        start_ns, end_ns = intervals.extent(busy) or (0, 0)
        whole_ns, sum_ns = max(end_ns - start_ns, 1), sum(device.busy_ns for device in group)
        by_chance_ns = whole_ns * (1 - math.prod(1 - device.busy_ns / whole_ns for device in group))
        if sum_ns - intervals.length(busy) < (sum_ns - by_chance_ns) / 2:
            _share(group, busy)


def _is_made_up(process: Process, tid: Id) -> bool:
    return bool(process.facts) and isinstance(tid, int) and tid >= FIRST_MADE_UP_ID


def _thread_keys(seen: PidContents, first: Id | None) -> dict[str, str]:
    process = seen.process
    if not process.facts:  # another tool gives a thread one row, and need not give the main one the pid
        return {str(process.pid if first is None else first): model.MAIN_THREAD}
    names = {str(tid): _ROW_SUFFIX.sub("", name) for tid, name in seen.thread_names.items()}
    main = [str(process.facts.get("os_pid", process.pid))]
    if first is not None and process.source != model.OPERATORS and _is_made_up(process, first):
        main.append(str(first))
    aliases = {names[tid] for tid in main if tid in names}
    keys = {tid: model.MAIN_THREAD if name in aliases else name for tid, name in names.items()}
    return keys | dict.fromkeys(main, model.MAIN_THREAD)


def _threads(seen: PidContents) -> list[tuple[Id, str, Rows]]:
    """The main one first. Its row of samples has the lowest made-up id, whatever its name."""
    process = seen.process
    found = []
    for (source, tid), rows in seen.slices.items():
        if source == process.source:
            name = seen.thread_names.get(tid, f"thread {tid}").removesuffix(f" {source}")
            is_main = name == model.MAIN_THREAD or tid in (process.pid, process.facts.get("os_pid"))
            order = (not is_main, -len(rows) if source == model.OPERATORS else 0, len(str(tid)), str(tid))
            found.append((order, tid, name, rows))
    return [(tid, name, rows) for _, tid, name, rows in sorted(found, key=lambda item: item[0])]
