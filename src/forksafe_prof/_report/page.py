"""The HTML page: one file, with its scripts and data inside."""

import base64
import hashlib
import html
import json
import os
from collections.abc import Iterable
from importlib.resources import files
from string import Template
from typing import Any

from forksafe_prof._formats.conventions import RESIDENT
from forksafe_prof._report import model, thinned
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.report import Report, make_report, with_rows
from forksafe_prof._report.roles import roles_of
from forksafe_prof._report.stacks import Profile

MOST_PROCESSES = 1000
_ROWS = 10  # of a table
_MOST_POINTS = 300  # of a plot as wide as the trace
_MOST_FRAMES = 3000  # of a flame graph


def make_page(
    job: Job, served: dict[str, Any] | None = None, with_source: bool = True, report: Report | None = None
) -> bytes:
    """`served` tells the page where the full traces and Perfetto are. `report` is one made earlier."""
    functions: dict[Function, int] = {}
    roles = roles_of(job)
    flames = [
        {
            "all": _flame(role.profile(), functions),
            "steps": _flame(role.profile(steps_only=True), functions)
            if any(p.step_ns for p in role.processes) and not any(map(thinned.lost_steps, role.processes))
            else None,
        }
        for role in roles
    ]
    role_of = {process: index for index, role in enumerate(roles) for process in role.processes}
    shown = _chosen(job)
    data = {
        "report": with_rows(job, report, _ROWS, with_source)
        if report
        else make_report(job, _ROWS, with_source),
        "flames": flames,
        "functions": [(*function, function.is_own_code()) for function in functions],
        "processes": [_row(job, process, depth, role_of.get(process)) for depth, process in shown],
        "left_out": len(job.processes) - len(shown),
        "served": served,
    }
    style, library, script = map(_asset, ("page.css", "d3-flame-graph.min.js", "page.js"))
    # Only these two scripts may run and nothing may be loaded, whatever a trace's names hold.
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(library)} {_hash(script)}"
    page = Template(_asset("page.html")).substitute(
        policy=f"{policy}; img-src data:; connect-src 'self'",
        title=html.escape(os.path.basename(job.files[0])),
        style=style,
        library=library,
        script=script,
        licences=html.escape(_asset("d3-flame-graph.LICENSES.txt")),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
    return page.encode("utf-8", "replace")


def is_page(start: bytes) -> bool:
    """Whether a file that starts so is one that `make_page` made."""
    return start.startswith(b"<!doctype html>") and b" - fsprof</title>\n<style>" in start


def _asset(name: str) -> str:
    return (files("forksafe_prof._report") / "assets" / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _flame(profile: Profile, functions: dict[Function, int]) -> list[tuple[int, ...]]:
    """A row for each frame, after its parent's: the parent's index, the function, wall, CPU and native us."""
    totals = profile.with_callees()
    # A parent has at least its child's time, and a lower number. So no frame is kept without its parent.
    kept = set(sorted(totals, key=lambda s: (-totals[s].wall_ns, s.number))[: _MOST_FRAMES // 2])
    running = sorted(
        (s for s in totals if totals[s].all_cpu_ns), key=lambda s: (-totals[s].all_cpu_ns, s.number)
    )
    ordered = sorted(kept.union(running[: _MOST_FRAMES // 2]), key=lambda stack: stack.number)
    places = {stack: place for place, stack in enumerate(ordered)}
    return [
        (
            places[stack.parent] if stack.parent else -1,
            functions.setdefault(stack.function, len(functions)),
            totals[stack].wall_ns // 1000,
            totals[stack].cpu_ns // 1000,
            totals[stack].native_ns // 1000,
        )
        for stack in ordered
    ]


def _chosen(job: Job) -> list[tuple[int, Process]]:
    """The processes to show, in tree order with their depths. If there are too many, the longest-lived."""
    kept = set(sorted(job.processes, key=lambda process: -process.life_ns)[:MOST_PROCESSES])
    roots = sorted((p for p in job.processes if not p.parent), key=lambda process: process.host)
    pending, found = [(0, root) for root in reversed(roots)], []
    while pending:
        depth, process = pending.pop()
        if process in kept:
            found.append((depth, process))
        children = sorted(process.children, key=lambda child: child.rank or 0)
        pending += [(depth + (process in kept), child) for child in reversed(children)]
    return found


def _row(job: Job, process: Process, depth: int, role: int | None) -> dict[str, Any]:
    points = max(1, _MOST_POINTS * process.life_ns // max(job.duration_ns, 1))
    memory = process.rows(RESIDENT)
    return {
        "pid": process.pid,
        "os_pid": str(process.facts.get("os_pid", process.pid)),
        "host": process.host,
        "name": job.name_of(process),
        "depth": depth,
        "role": role,
        "start_s": (process.start_ns - job.start_ns) / 1e9 if process.life_ns else None,
        "life_s": process.life_ns / 1e9,
        "cpu": _cpu(process, points),
        "memory": _plot(process, _held(process, memory), points) if memory else [],
        "peak_mb": max((row[1] for row in memory), default=None),
        "outcome": str(process.facts.get("outcome", "")),
        "reason": str(process.facts.get("reason", "")),
    }


def _cpu(process: Process, points: int) -> list[float]:
    """Prefers the readings of the whole process, since older samples miss threads that are not Python's."""
    if readings := process.rows(model.CPU):
        return _plot(process, _held(process, readings), points)
    if not process.has_cpu_clock:
        return []
    segments = (
        row for thread in process.threads + process.native_threads for row in thread.states or thread.segments
    )
    return _plot(process, ((row[0], row[1], 100 * row[3] / (row[1] - row[0])) for row in segments), points)


def _held(process: Process, readings: Iterable[tuple[Any, ...]]) -> Iterable[tuple[int, int, float]]:
    """A counter's value holds until the next. The first also stands for the moments before it."""
    since_ns, held = process.start_ns, None
    for time_ns, value in readings:
        if held is not None:
            yield since_ns, time_ns, held
            since_ns = time_ns
        held = value
    yield since_ns, process.end_ns, held or 0


def _plot(process: Process, levels: Iterable[tuple[int, int, float]], points: int) -> list[float]:
    """Splits the process's life into `points` equal parts, and returns the mean level in each."""
    if not process.life_ns:
        return []
    means, scale = [0.0] * points, points / process.life_ns
    for start_ns, end_ns, value in levels:
        start, end = max(start_ns - process.start_ns, 0) * scale, (end_ns - process.start_ns) * scale
        for index in range(int(start), min(int(end) + 1, points)):
            means[index] += value * max(min(end, index + 1) - max(start, index), 0)
    return [round(mean) for mean in means]
