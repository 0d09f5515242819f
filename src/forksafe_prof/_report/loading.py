"""Reads trace files into a Job, in bounded memory."""

import contextlib
import gc
import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from forksafe_prof._base.errors import FormatError
from forksafe_prof._formats import records
from forksafe_prof._formats.conventions import TRACE_VERSION
from forksafe_prof._formats.reading import TraceFile, open_trace
from forksafe_prof._formats.sink import Event
from forksafe_prof._report import intervals
from forksafe_prof._report.contents import Id, PidContents, Tracks, id_of
from forksafe_prof._report.events import EventReader
from forksafe_prof._report.model import Device, Job, Process
from forksafe_prof._report.rows import HELD_ROWS, Rows, Store
from forksafe_prof._report.stack_table import UnusableTableError
from forksafe_prof._report.stacks import Stacks
from forksafe_prof._report.threads import ThreadMaker

LoadProgress = Callable[[str, float], object]  # a stage, and how much of it is done; it may raise to give up
_OBJECTS_A_COLLECTION = 200_000


@contextlib.contextmanager
def open_job(
    paths: Sequence[str], progress: LoadProgress = lambda stage, done: None, held_rows: int = HELD_ROWS
) -> Iterator[Job]:
    """Several files are taken as parts of one job, on one clock."""
    with contextlib.closing(Store(held_rows)) as store, _few_collections():
        loader = _Loader(store, progress)
        for index, path in enumerate(paths):
            loader.read(path, index, len(paths))
        job = loader.finish(list(paths))
        store.on_work = lambda: progress("analysing", 1)
        yield job


@contextlib.contextmanager
def _few_collections() -> Iterator[None]:
    """We make millions of rows and next to no garbage, so at its usual pace the collector wastes time."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_A_COLLECTION, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _base_ns(top: Event, default: int) -> int:
    base_ns = top.get("baseTimeNanoseconds")
    return base_ns if type(base_ns) is int else default


class _Loader:
    def __init__(self, store: Store, progress: LoadProgress) -> None:
        self._store = store
        self._progress = progress
        self._stacks, self._line_stacks = Stacks(), Stacks()
        self._tracks = Tracks()
        self._base_ns: int | None = None
        self._seen: list[PidContents] = []
        self._absent: dict[tuple[str, Id], Process] = {}
        self._parents: dict[Process, tuple[dict[Id, PidContents], Id]] = {}
        self._devices: list[Device] = []
        self._hosts: list[dict[str, Any]] = []

    def read(self, path: str, index: int, count: int) -> None:
        stage = f"reading {os.path.basename(path)}"
        with open_trace(path, partial(self._show, stage, index, count), records.parse) as trace:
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

        def take(shift_ns: int, uses_tables: bool = True) -> dict[Id, PidContents]:
            reader = EventReader(
                self._store, self._stacks, self._line_stacks, self._tracks, shift_ns, uses_tables
            )
            try:
                reader.take(trace)
            except UnusableTableError:
                return take(shift_ns, uses_tables=False)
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
            pid = id_of(facts.get("pid"))
            found = by_pid.get(pid)
            process = found.process if found else Process(pid, self._store)
            process.facts, process.host = facts, str(facts.get("host") or top.get("host_name", ""))
            process.role = str(facts.get("role") or facts.get("name") or facts.get("command") or pid)[:1024]
            if not found or found.start_ns is None:
                process = self._absent.setdefault((process.host, pid), process)
            self._parents[process] = by_pid, id_of(facts.get("ppid"))

        timed = [seen for seen in by_pid.values() if seen.start_ns is not None]
        working = [s for s in timed if s.process.facts or s.has_stacks or s.process.kinds]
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
        done, maker = 0, ThreadMaker(self._stacks, self._line_stacks, self._tracks)
        self._store.on_work = lambda: self._progress("sorting", done / max(len(self._seen), 1))
        gpu_work: dict[Process | None, list[Rows]] = {}
        for device in self._devices:
            gpu_work.setdefault(device.owner, []).append(device.work)
        for seen in self._seen:
            maker.complete(seen, gpu_work.get(seen.process, []))
            done += 1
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
