"""Tells files of two runs, which are for `fsprof diff`, from the parts of one job."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from forksafe_prof._formats.reading import open_trace
from forksafe_prof._report.findings.finding import duration
from forksafe_prof._report.model import Job

Entry = dict[str, Any]  # a process, as in a trace's `fsprof` object

_RANK = re.compile(r"rank \d+")
_WORKER = re.compile(r"(?<!^rank)[ -]\d+(:\d+)*$")
_CLOCK_ERROR_US = 60e6  # between hosts


@dataclass
class _Stretch:
    """Processes that overlap in time, directly or through others."""

    start_us: float
    end_us: float
    entries: list[Entry] = field(default_factory=list)

    def values(self, key: str) -> set[str]:
        return {str(entry[key]) for entry in self.entries if entry.get(key)}

    def ranks(self) -> set[str]:
        return {found[0] for role in self.values("role") if (found := _RANK.match(role))}

    def has_only_workers(self) -> bool:
        return all(entry.get("forked") or _WORKER.search(str(entry.get("role"))) for entry in self.entries)


def entries_of(job: Job) -> list[Entry]:
    return [
        p.facts | {"role": p.role, "host": p.host, "start_us": p.start_ns / 1000, "end_us": p.end_ns / 1000}
        for p in job.processes
        if p.is_python and p.life_ns
    ]


def remarks(files: Sequence[str], entries: Iterable[Entry]) -> list[str]:
    """One phrase, or none."""
    stretches = _stretches(entries) if len(files) > 1 else []
    for early, late in pairwise(stretches):
        if _are_two_runs(early, late) and not _are_one_capture(files):
            gap = duration(1000 * (late.start_us - early.end_us))
            names = shlex.join(files) if len(files) == 2 else "BEFORE AFTER"
            return [
                f"these files look like separate runs, since one begins {gap} after another ends, and here "
                f"they are added up. To compare them, use `fsprof diff {names}`"
            ]
    return []


def _stretches(entries: Iterable[Entry]) -> list[_Stretch]:
    found: list[_Stretch] = []
    timed = (entry for entry in entries if None not in (entry.get("start_us"), entry.get("end_us")))
    for entry in sorted(timed, key=lambda entry: entry["start_us"]):
        if not found or entry["start_us"] > found[-1].end_us:
            found.append(_Stretch(entry["start_us"], entry["end_us"]))
        found[-1].end_us = max(found[-1].end_us, entry["end_us"])
        found[-1].entries.append(entry)
    return found


def _are_two_runs(early: _Stretch, late: _Stretch) -> bool:
    if early.ranks() and late.ranks():
        return not early.ranks().isdisjoint(late.ranks())
    if early.values("job") & late.values("job") and (early.has_only_workers() or late.has_only_workers()):
        return not early.values("os_pid").isdisjoint(late.values("os_pid"))
    return early.values("host") == late.values("host") or late.start_us - early.end_us > _CLOCK_ERROR_US


def _are_one_capture(files: Sequence[str]) -> bool:
    """As those of --per-process are. A pipe cannot be read again."""
    captures = set()
    for file in filter(os.path.isfile, files):
        with open_trace(file) as trace:
            captures.add(str(trace.top.get("trace_id") or file))
    return len(captures) == 1
