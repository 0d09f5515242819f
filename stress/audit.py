"""Compares each trace with the ledger.

A span is *committed* once its block has ended (or, for one that its process dies in, begun) and its
ledger record is whole. A trace *owes* a span if lacking it is a failure. A whole-run trace owes every
committed span. A window owes those that ended before it did, and that either

- belong to a process whose start was asked for after the window opened: all of them, from its first; or
- began after the moment at which the trace says that their process joined.

The window's end is the harness's own: the duration that it asked for, or the signal that it sent. All times
are CLOCK_MONOTONIC, and where one is known only within bounds, the bound that owes less is used.
"""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stress.tally import Tally

_NEVER_NS = 2**63


@dataclass
class AskedWindow:
    """The defaults describe a capture of the whole run."""

    path: Path
    asked_ns: int = 0  # it began after this
    duration_ns: int = _NEVER_NS
    open_ns: int = 0  # and before this
    cut_ns: int = _NEVER_NS
    must_hold: int | None = None  # a pid


class LedgerSpan(NamedTuple):
    began_ns: int
    ended_ns: int
    key: str
    n: int
    pid: int
    is_open: bool


class LedgerChild(NamedTuple):
    way: str
    end: str
    asked_ns: int


class Ledger:
    def __init__(self, path: Path) -> None:
        self.forks = 0
        self.children: dict[str, LedgerChild] = {}
        self.spans: dict[tuple[str, int], LedgerSpan] = {}
        self.foreign: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        self.wrong_ends: list[tuple[str, str, str]] = []
        self.objects: list[int] = []
        self.done = Counter[str]()
        for line in path.read_text().splitlines():
            match line.split():
                case ["span", key, n, pid, began, ended, is_open, "."]:
                    self.spans[key, int(n)] = LedgerSpan(
                        int(began), int(ended), key, int(n), int(pid), is_open == "1"
                    )
                case ["fork", "."]:
                    self.forks += 1
                case ["child", key, way, end, asked, "."]:
                    self.children[key] = LedgerChild(way, end, int(asked))
                case ["status", key, expected, status, "."] if status != expected:
                    self.wrong_ends.append((key, expected, status))
                case ["foreign", pid, began, ended, "."]:
                    self.foreign[int(pid)].append((int(began), int(ended)))
                case ["objects", count, "."]:
                    self.objects.append(int(count))
                case ["done", what, "."]:
                    self.done[what] += 1
        self.in_order = sorted(self.spans.values())

    def count(self, tally: Tally) -> None:
        tally.counts.update(forks=self.forks, children=len(self.children))
        for key, expected, status in self.wrong_ends:
            tally.miss("crashes", f"{self.describe(key)} ended with {status}, not {expected}")

    def describe(self, key: str) -> str:
        child = self.children.get(_child_of(key))
        return f"child {key} ({child.way}, {child.end})" if child else key


def _child_of(key: str) -> str:
    return key.partition("/")[0]


def _ns(microseconds: float) -> int:
    return round(microseconds * 1000)


class Audit:
    def __init__(self, ledger: Ledger, window: AskedWindow, tally: Tally) -> None:
        self._ledger, self._window, self._tally = ledger, window, tally
        trace = json.loads(window.path.read_bytes())
        self._processes = {process["pid"]: process for process in trace["fsprof"]["processes"]}
        self._recorded = [process for process in self._processes.values() if process["start_us"] is not None]
        self._events: defaultdict[tuple[str, int], list[dict[str, Any]]] = defaultdict(list)
        self._all_events: list[dict[str, Any]] = trace["traceEvents"]
        for event in self._all_events:
            if event.get("cat") == "user_annotation" and event["name"] == "numbered":
                self._events[event["args"]["key"], event["args"]["n"]].append(event)
        self._earliest_ns, self._latest_ns = self._bound_start()

    def _bound_start(self) -> tuple[int, int]:
        """The trace's zero. Each span lies between two clock readings, which pins it to microseconds."""
        earliest_ns, latest_ns = self._window.asked_ns, self._window.open_ns or _NEVER_NS
        for name, (event, *_) in self._events.items():
            if (span := self._ledger.spans.get(name)) and "fsprof.began_earlier" not in event["args"]:
                earliest_ns = max(earliest_ns, span.began_ns - _ns(event["ts"]))
                latest_ns = min(latest_ns, span.ended_ns - _ns(event["ts"]))
        return earliest_ns, latest_ns

    def run(self, owes_calls: bool = False) -> None:
        name, tally = self._window.path.name, self._tally
        tally.counts["captures"] += 1
        if self._earliest_ns > self._latest_ns:
            tally.miss("failed_captures", f"{name}: its times do not fit the clock that the job read")
        if (pid := self._window.must_hold) and all(p["os_pid"] != pid for p in self._recorded):
            tally.miss("failed_captures", f"{name}: the parent is not in it: {self._processes.get(pid)}")
        self._count_lost()
        if owes_calls:
            self._count_lost_calls()
        self._count_duplicated()
        self._count_phantoms()

    def _owed(self) -> list[LedgerSpan]:
        window, spans = self._window, self._ledger.in_order
        joined_ns: dict[int, int] = {}  # with a pid used twice, the second process was born in the window
        for process in self._recorded:
            at_ns = self._latest_ns + _ns(process["start_us"])
            joined_ns[process["os_pid"]] = min(at_ns, joined_ns.get(process["os_pid"], at_ns))
        open_ns = min([window.open_ns, *joined_ns.values()])
        end_ns = min(self._earliest_ns + window.duration_ns, window.cut_ns)
        owed = []
        for span in spans[bisect_left(spans, (open_ns,)) : bisect_left(spans, (end_ns,))]:
            child = self._ledger.children.get(_child_of(span.key))
            is_newborn = (child.asked_ns if child else 0) >= open_ns
            if span.ended_ns < end_ns and (is_newborn or span.began_ns >= joined_ns.get(span.pid, _NEVER_NS)):
                owed.append(span)
        return owed

    def _count_lost(self) -> None:
        tally, lost_by_child = self._tally, Counter[str]()
        for span in self._owed():
            events = self._events.get((span.key, span.n), ())
            is_lost = not any(
                self._os_pid(event) == span.pid and ("fsprof.unfinished" in event["args"]) == span.is_open
                for event in events
            )
            tally.counts["committed_events"] += 1
            lost_by_child[_child_of(span.key)] += is_lost
            if is_lost:
                where = f"{self._window.path.name}: {self._ledger.describe(span.key)}"
                tally.miss("lost_events", f"{where}: {span}; the trace has {list(events) or 'nothing'}")
        for key, lost in lost_by_child.items():
            if child := self._ledger.children.get(key):
                for row in (f"start/{child.way}", f"end/{child.end}"):
                    tally.owing[row] += 1
                    tally.kept[row] += not lost

    def _count_lost_calls(self) -> None:
        """A process that died inside a span was inside some calls too.

        One that was born before the window joins on another thread, and may die halfway through that.
        """
        joining = {p["os_pid"] for p in self._recorded if "was starting" in p["collectors"].get("python", "")}
        died_in_calls = {
            self._os_pid(event)
            for event in self._all_events
            if event.get("cat") == "python_function" and "fsprof.unfinished" in event.get("args", ())
        }
        for span in self._owed():
            child = self._ledger.children.get(_child_of(span.key))
            if span.pid in joining and child and child.asked_ns < self._window.open_ns:
                continue
            self._tally.counts["last_stacks"] += span.is_open
            if span.is_open and span.pid not in died_in_calls:
                where = f"{self._window.path.name}: {self._ledger.describe(span.key)}"
                self._tally.miss("lost_events", f"{where}: the calls that it died in are not there")

    def _count_duplicated(self) -> None:
        """Owed or not, a span must show at most once, and never under another process."""
        for name, events in self._events.items():
            span = self._ledger.spans.get(name)
            rightful = not span or any(self._os_pid(event) == span.pid for event in events)
            if extra := len(events) - rightful:
                where = f"{self._window.path.name}: {self._ledger.describe(name[0])}"
                self._tally.miss("duplicated_events", f"{where}: {span}; the trace has {events}", extra)

    def _count_phantoms(self) -> None:
        for process in self._recorded:
            at_ns = self._earliest_ns + _ns(process["start_us"])  # pids are reused, so the time must fit too
            if any(
                began <= at_ns <= ended for began, ended in self._ledger.foreign.get(process["os_pid"], ())
            ):
                self._tally.miss("phantom_workers", f"{self._window.path.name}: {process}")

    def _os_pid(self, event: dict[str, Any]) -> int | None:
        return self._processes.get(event["pid"], {}).get("os_pid")
