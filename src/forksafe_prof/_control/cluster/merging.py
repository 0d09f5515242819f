"""Joins traces into one, a file at a time. Memory grows with the processes, and not with the events."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import index
from typing import Any, NamedTuple

from forksafe_prof._base.errors import FormatError, FsprofError, describe
from forksafe_prof._base.output import has_content
from forksafe_prof._export.results import ProcessResult
from forksafe_prof._formats.conventions import (
    CALL_CATEGORIES,
    EXTERNAL_ID,
    OPERATOR_CATEGORIES,
    TRACE_VERSION,
)
from forksafe_prof._formats.copying import Copier
from forksafe_prof._formats.free_space import Margin
from forksafe_prof._formats.reading import open_trace
from forksafe_prof._formats.sink import Event
from forksafe_prof._formats.writing import open_writer
from forksafe_prof._spool.owner import new_capture_id

SummaryData = dict[str, Any]

_FIRST_SPARE_PID = 100_000_000  # for pids that clash; clear of the ids that an export makes up for its rows
_BASE = "baseTimeNanoseconds"
_CPU_CATEGORIES = OPERATOR_CATEGORIES | CALL_CATEGORIES | {"user_annotation", "python_function"}


@dataclass
class Part:
    path: str
    host: str | None = None  # overrides the host name in the file
    base_ns: int | None = None  # the Unix time of its `ts` 0; overrides the one in the file
    about_host: SummaryData = field(default_factory=dict)  # for its entry in `hosts`


class Merged(NamedTuple):
    summary: SummaryData  # the trace's `fsprof` object
    has_events: bool


def merge(
    parts: Sequence[Part],
    path: str,
    absent_hosts: Sequence[SummaryData] = (),
    progress: Callable[[float], None] = lambda fraction: None,
    base_ns: int | None = None,
    margin: Margin | None = None,
) -> Merged:
    """Time 0 is `base_ns`, or else that of the earliest part."""
    heads = [_read_head(part) for part in parts]  # a file that is no trace is refused before the work begins
    if base_ns is None:
        base_ns = min((head.base_ns for head in heads if head.base_ns), default=0)
    names = {head.host for head in heads}
    header = {
        "schemaVersion": 1,
        "trace_id": new_capture_id(),
        "host_name": heads[0].host if len(names) == 1 else "",
        "displayTimeUnit": "ms",
        _BASE: base_ns,
    }
    try:
        with open_writer(path, header, 0, margin) as writer:
            union = _Union(Copier(writer), names_hosts=len(names) > 1)
            for done, (part, head) in enumerate(zip(parts, heads, strict=True)):

                def show(read: int, size: int, done: int = done) -> None:
                    progress((done + read / max(size, read, 1)) / len(parts))

                union.add(part, head, head.base_ns - base_ns, show)
            if not union.has_events and has_content(path):
                raise FsprofError(f"there are no events to merge, so {path} is left as it was")
            footer = union.close(absent_hosts)
            writer.close(footer | {"traceName": os.path.basename(path)})
    except OSError as error:
        raise FsprofError(f"cannot write {path}: {describe(error)}") from None
    return Merged(footer["fsprof"], union.has_events)


@dataclass
class _Head:
    host: str  # empty if the file is of several
    base_ns: int
    capture: str


def _read_head(part: Part) -> _Head:
    if os.path.exists(part.path) and not os.path.isfile(part.path):
        raise FsprofError(f"cannot merge {part.path}: it is not a regular file")
    with open_trace(part.path) as trace:
        if _BASE not in trace.top:  # some versions of Kineto put it after the events
            deque(trace.events(), maxlen=0)
        top = trace.top
    base_ns = top.get(_BASE, 0) if part.base_ns is None else part.base_ns
    if not isinstance(base_ns, int | float) or not 0 <= base_ns < 2**63:
        raise FormatError(f"cannot merge {part.path}: its {_BASE} is {base_ns!r:.40}, not a time")
    host = part.host or str(top.get("host_name", os.path.basename(part.path)))
    return _Head(host, int(base_ns), str(top.get("trace_id") or part.path))


class _Pids:
    """Gives each process a pid that is unique in the merged trace.

    It keeps its own unless a process of another capture or host already has that. The files of one capture
    share one numbering.
    """

    def __init__(self) -> None:
        self._given: dict[tuple[str, str, int], int] = {}
        self._hosts: dict[int, str] = {}
        self._spare = count(_FIRST_SPARE_PID)

    def of(self, head: _Head, pid: int) -> int:
        key = (head.host, head.capture, pid)
        if key not in self._given:
            while pid in self._hosts:
                pid = next(self._spare)
            self._given[key], self._hosts[pid] = pid, head.host
        return self._given[key]

    def of_parent(self, head: _Head, pid: int) -> int:
        """Maps a parent's pid. One that is not in the trace must not match a process of another host."""
        is_plain = (head.host, head.capture, pid) not in self._given and self._hosts.get(pid) == head.host
        return pid if is_plain or not pid else self.of(head, pid)


class _Union:
    def __init__(self, copier: Copier, names_hosts: bool) -> None:
        self.has_events = False  # other than names
        self._copier = copier
        self._names_hosts = names_hosts
        self._pids = _Pids()
        self._hosts: dict[str, SummaryData] = {}
        self._listed: dict[str, dict[int, tuple[_Head, SummaryData]]] = {"processes": {}, "programs": {}}
        self._ranks: list[object] = []
        self._devices: object = []
        self._longest_us = 0.0
        self._correlation_base = self._highest_correlation = 0

    def add(self, part: Part, head: _Head, shift_ns: int, show: Callable[[int, int], None]) -> None:
        times_us: dict[int, list[float]] = {}
        with open_trace(part.path, show) as trace:
            events = self._adapted(trace.events(), head, times_us)
            self._copier.copy(events, shift_ns, lambda pid: self._pids.of(head, pid))
            top = trace.top
        # Correlation and external ids have 32 bits, and each file gets the next unused block of them. A file
        # that was itself merged uses several blocks.
        self._correlation_base = ((self._highest_correlation >> 32) + 1) << 32
        self._ranks += [top["distributedInfo"]] if "distributedInfo" in top else []
        self._devices = self._devices or top.get("deviceProperties", [])
        try:
            summary = top["fsprof"] if "fsprof" in top else _summary_of_foreign(top, head.host, times_us)
            if summary["version"] > TRACE_VERSION:
                raise FormatError(f"cannot merge {part.path}: it needs a newer forksafe-prof")
            self._add_summary(summary, part, head, shift_ns / 1000)
        except (KeyError, TypeError, AttributeError) as error:
            raise FormatError(f"cannot merge {part.path}: its fsprof object is damaged ({error!r})") from None

    def _adapted(
        self, events: Iterator[Event], head: _Head, times_us: dict[int, list[float]]
    ) -> Iterator[Event]:
        label = f" ({head.host})" if self._names_hosts and head.host else ""
        for event in events:
            category, args = event.get("cat"), event.get("args", {})
            self.has_events = self.has_events or event["ph"] != "M"
            if category in _CPU_CATEGORIES and event["ph"] == "X":
                start_us, end_us = event["ts"], event["ts"] + event["dur"]
                known = times_us.get(event["pid"]) or times_us.setdefault(event["pid"], [start_us, end_us])
                if start_us < known[0]:
                    known[0] = start_us
                if end_us > known[1]:
                    known[1] = end_us
            if EXTERNAL_ID in args and type(args[EXTERNAL_ID]) is int and args[EXTERNAL_ID]:  # 0 is none
                args[EXTERNAL_ID] += self._correlation_base
                self._highest_correlation = max(self._highest_correlation, args[EXTERNAL_ID])
            if "correlation" in args and category != "user_annotation" and type(args["correlation"]) is int:
                # These ids link GPU work to the process that launched it, so they must not clash.
                args["correlation"] += self._correlation_base
                self._highest_correlation = max(self._highest_correlation, args["correlation"])
            elif category == "process" and type(args.get("ppid")) is int:
                args["ppid"] = self._pids.of(head, args["ppid"])
            elif event["ph"] == "M" and event["name"] == "process_name":
                args["name"] = f"{args.get('name', '')}{label}"
            yield event

    def _add_summary(self, summary: SummaryData, part: Part, head: _Head, shift_us: float) -> None:
        self._longest_us = max(self._longest_us, summary.get("duration_us", 0))
        for entry in summary["hosts"]:
            reasons = _joined(entry["reason"], part.about_host.get("reason", ""))
            entry |= part.about_host | {"host": part.host or entry["host"], "reason": reasons}
            known = self._hosts.setdefault(entry["host"], entry)
            if known["outcome"] == entry["outcome"]:
                known["reason"] = _joined(known["reason"], reasons)
            elif entry["outcome"] == "traced":  # an earlier file listed this host as missing
                known |= entry
        for kind, listed in self._listed.items():
            for entry in summary.get(kind, ()):
                entry["pid"], entry["ppid"] = self._pids.of(head, index(entry["pid"])), index(entry["ppid"])
                if kind == "processes":
                    entry["os_pid"], entry["outcome"] = index(entry["os_pid"]), str(entry["outcome"])
                entry["host"] = part.host or entry.get("host", head.host)
                for key in ("start_us", "end_us"):
                    if entry.get(key) is not None:
                        entry[key] = round(entry[key] + shift_us, 3)
                # The first entry wins: every per-process file repeats the processes that have no file.
                listed.setdefault(entry["pid"], (head, entry))

    def close(self, absent_hosts: Sequence[SummaryData]) -> SummaryData:
        summary: SummaryData = {"version": TRACE_VERSION, "hosts": [*self._hosts.values(), *absent_hosts]}
        for kind, listed in self._listed.items():
            summary[kind] = [
                e | {"ppid": self._pids.of_parent(head, e["ppid"])} for head, e in listed.values()
            ]
        recorded = [p for p in summary["processes"] if None not in (p.get("start_us"), p.get("end_us"))]
        whole_us = (
            max(p["end_us"] for p in recorded) - min(p["start_us"] for p in recorded) if recorded else 0
        )
        summary["duration_us"] = round(max(self._longest_us, whole_us), 3)
        distributed = {"distributedInfo": self._ranks[0]} if len(self._ranks) == 1 else {}
        return {"deviceProperties": self._devices, **distributed, "fsprof": summary}


def _joined(*reasons: str) -> str:
    return "; ".join(dict.fromkeys(each for reason in reasons for each in reason.split("; ") if each))


def _summary_of_foreign(top: SummaryData, host: str, times_us: dict[int, list[float]]) -> SummaryData:
    """Makes an `fsprof` object for a trace that has none, such as Kineto's.

    Kineto gives the rank and the host once for the file. A merged trace needs them for each process.
    """
    about = top.get("distributedInfo")
    role = "python" if "host_name" in top else f"python ({host})"  # `host` is then the file's name
    role = f"rank {about['rank']}" if isinstance(about, dict) and "rank" in about else role
    processes = [
        ProcessResult(pid, pid, 0, host, role=role).as_data() | {"start_us": start_us, "end_us": end_us}
        for pid, (start_us, end_us) in times_us.items()
        if type(pid) is int
    ]
    hosts = [{"host": host, "outcome": "traced", "reason": ""}]
    return {"version": TRACE_VERSION, "hosts": hosts, "processes": processes}
