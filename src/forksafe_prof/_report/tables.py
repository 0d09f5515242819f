"""Where each role's time went."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

from forksafe_prof._formats.conventions import SPAN_CATEGORY
from forksafe_prof._report import intervals, model, stretch, thinned, totals
from forksafe_prof._report.findings import gpu
from forksafe_prof._report.frames import NATIVE_THREADS, Function
from forksafe_prof._report.gpu_time.tables import describe_causes
from forksafe_prof._report.memory import describe_memory
from forksafe_prof._report.model import Device, Job
from forksafe_prof._report.modules import describe_modules
from forksafe_prof._report.operators import describe_operators
from forksafe_prof._report.roles import Role
from forksafe_prof._report.rows import Rows
from forksafe_prof._report.sources import source_of
from forksafe_prof._report.spans import times_by_name
from forksafe_prof._report.stacks import Profile, Time, native_left_over
from forksafe_prof._report.step_table import describe_phases, describe_steps
from forksafe_prof._report.thinned import Need, Recent
from forksafe_prof._spool.sample import WAITS

_THREAD_NUMBER = re.compile(r"\d+$")

# In a thinned trace, these are of the recent stretch if the role has lost details that they need.
_NEEDS = {
    "steps": Need.LOOP | Need.SPANS | Need.STACKS,
    "phases": Need.LOOP | Need.STACKS,
    "operators": Need.OPERATOR_NAMES,
    "operators_by_shape": Need.OPERATORS,
} | dict.fromkeys(
    ("threads", "thread_time_s", "running_s", "by_self", "by_total", "by_line", "modules"), Need.STACKS
)
_OF_GPU_TABLES = Need.GPU | Need.LOOP | Need.SPANS | Need.OPERATORS | Need.STACKS

_Weight = Callable[[Time], int]


def describe_role(
    job: Job, recent: Recent | None, role: Role, count: int, with_source: bool
) -> dict[str, Any]:
    found = _describe_role(job, role, count, with_source) | {"recent": None}
    keys = [key for key, needs in _NEEDS.items() if thinned.lacks(role.processes, needs)]
    if not keys:
        return found
    part = Role(role.name, recent.parts_of(role.processes) if recent else [])
    if not (recent and part.processes):
        # A call that was left out counts as its caller's time, which is still true.
        return found | {key: None if key == "steps" else [] for key in keys if _NEEDS[key] != Need.STACKS}
    later = _describe_role(recent.job, part, count, with_source)
    about = {"keys": keys, "time_s": later["time_s"], "text": stretch.last_in_words(recent.job)}
    return found | {key: later[key] for key in keys} | {"recent": about}


def _describe_role(job: Job, role: Role, count: int, with_source: bool) -> dict[str, Any]:
    """Over all its recorded time, whether or not that lies in steps."""
    profile = role.profile()
    own, total, whole = profile.by_self(), profile.by_total(), profile.total()
    weight_ns = _weight_for(role, whole)
    outer = totals.choose(profile, total, weight_ns, count)
    sources = sorted({process.source for process in role.processes} - {""})
    native = _native_threads(role)
    native_ns = sum(time.cpu_ns for time in native.values())
    if left_over := native_left_over(native_ns, own.values()):
        own[NATIVE_THREADS] = total[NATIVE_THREADS] = left_over
    inner = sorted(own, key=lambda function: -weight_ns(own[function]))
    return {
        "role": role.name,
        "pids": [process.pid for process in role.processes],
        "processes": sum(process.count for process in role.processes),
        "idle": role.is_idle(profile),
        "time_s": role.life_ns / 1e9,
        "threads": sum(thread.count for _, thread in role.threads),
        "thread_time_s": max(role.life_ns, whole.wall_ns) / 1e9,
        "running_s": whole.cpu_ns / 1e9,
        "sources": sources,
        "running_is_measured": all(process.has_cpu_clock for process in role.processes if process.threads),
        "steps": describe_steps(job, role) if role.has_steps else None,
        "phases": describe_phases(job, role),
        "by_self": [_row(function, own, total) for function in inner[:count]],
        "by_total": [_row(function, own, total) for function in outer],
        "by_line": _describe_lines(role, role.line_profile(job), weight_ns, count, with_source),
        "native_running_s": native_ns / 1e9,
        "native_threads": [
            {"name": name, "count": time.visits, "running_s": time.cpu_ns / 1e9}
            for name, time in islice(native.items(), count)
        ],
        "memory": describe_memory(role.processes),
        "spans": _describe_spans(job, role, count),
        "modules": describe_modules(profile, count),
        **describe_operators(job, role.processes, count),
    }


def _weight_for(role: Role, whole: Time) -> _Weight:
    """What rows are ordered by: their time, or the CPU time with the native threads' if that is more.

    Many blocked threads would push the work out of the tables. So if over two a process are blocked on
    average, all their blocked time together weighs as much as half a thread in each process.
    """
    scale = role.life_ns / 2 / whole.blocked_ns if whole.blocked_ns > 2 * role.life_ns else 1
    return lambda time: max(time.wall_ns - int((1 - scale) * time.blocked_ns), time.all_cpu_ns)


def _row(function: Function, own: dict[Function, Time], total: dict[Function, Time]) -> dict[str, Any]:
    return function._asdict() | {
        "self": _seconds(own.get(function, Time())),
        "total": _seconds(total[function]),
    }


def _seconds(time: Time) -> dict[str, Any]:
    waiting_ns = time.wall_ns - time.cpu_ns
    waits_ns = {wait: time.waited_ns(wait) for wait in WAITS}
    waits_ns["other"] += waiting_ns - sum(waits_ns.values())  # a trace with no states does not say why
    return {
        "running_s": time.cpu_ns / 1e9,
        "waiting_s": waiting_ns / 1e9,
        "waits_s": {wait: ns / 1e9 for wait, ns in waits_ns.items()},
        "native_running_s": time.native_ns / 1e9,
    }


def _describe_lines(
    role: Role, profile: Profile, weight_ns: _Weight, count: int, with_source: bool
) -> list[dict[str, Any]]:
    """First the lines where time was spent, then the user's lines that only led to those.

    For this order, the time in a library is spent at the user's line that called it, which they can change.
    The library's own line tells of that time again, so it counts half.
    """
    own, total = profile.by_self(), profile.by_total()
    owned = profile.by(lambda stack: filter(None, [stack.users_frame()]))
    least_ns = weight_ns(profile.total()) / 100

    def rank(line: Function) -> tuple[int, int]:
        is_users = line.is_own_code()
        spent_ns = weight_ns(owned.get(line, Time())) if is_users else weight_ns(own[line]) // 2
        return spent_ns * (spent_ns >= least_ns), weight_ns(total[line]) if is_users else spent_ns

    known = (line for line in total if line.line and (line in own or line.is_own_code()))
    lines = sorted(known, key=rank, reverse=True)[:count]
    texts = source_of(lines, role.processes) if with_source else {}
    return [_row(line, own, total) | {"source": texts.get(line)} for line in lines]


def _native_threads(role: Role) -> dict[str, Time]:
    """By name, the busiest first. `visits` counts the threads."""
    found: defaultdict[str, list[tuple[str, int, int]]] = defaultdict(list)
    for process in role.processes:
        for thread in process.native_threads:
            cpu_ns = thread.profile().total().cpu_ns
            found[_THREAD_NUMBER.sub("*", thread.name)].append((thread.name, cpu_ns, thread.count))
    times = {
        family if len({row[0] for row in threads}) > 1 else threads[0][0]: Time(
            0, sum(row[1] for row in threads), sum(row[2] for row in threads)
        )
        for family, threads in found.items()
    }
    return dict(sorted(times.items(), key=lambda item: -item[1].cpu_ns))


def _describe_spans(job: Job, role: Role, count: int) -> list[dict[str, Any]]:
    found = times_by_name(process.rows(model.SPANS) for process in role.processes)
    for lost in (lost for process in role.processes for lost in process.left_out):
        if lost.category == SPAN_CATEGORY and lost.name != thinned.STEP_NAME and lost.events:
            found.setdefault(job.stacks.number_of(lost.name), Time()).add(
                Time(lost.total_ns, visits=lost.events)
            )
    return _longest(job, found, count)


def _longest(job: Job, found: dict[int, Time], count: int) -> list[dict[str, Any]]:
    return [
        {"name": job.stacks.functions[number].name, "count": time.visits, "time_s": time.wall_ns / 1e9}
        for number, time in sorted(found.items(), key=lambda item: -item[1].wall_ns)[:count]
    ]


def describe_device(
    job: Job, recent: Recent | None, device: Device, count: int, with_source: bool
) -> dict[str, Any]:
    sharing = (it for it in job.devices if it is device or (it.shared and it.shared is device.shared))
    if not thinned.lacks((it.owner for it in sharing if it.owner), _OF_GPU_TABLES):
        return _describe_device(job, device, count, with_source) | {"recent": None}
    if recent and device.owner:
        owners = recent.parts_of([device.owner])
        for part in (it for it in recent.job.devices if it.name == device.name and it.owner in owners):
            about = {"text": stretch.last_in_words(recent.job)}
            return _describe_device(recent.job, part, count, with_source) | {"recent": about}
    unknown = replace(device, work=Rows(job.store), known_until_ns=-(2**80))
    return _describe_device(job, unknown, count, with_source) | {"recent": None}


def _describe_device(job: Job, device: Device, count: int, with_source: bool) -> dict[str, Any]:
    found: defaultdict[int, Time] = defaultdict(Time)
    for start, end, number, *_ in device.work:
        time = found[number]
        time.wall_ns += end - start
        time.visits += 1
    window_ns = intervals.length(gpu.window(device))
    is_unknown = not window_ns and device.known_until_ns < job.end_ns
    return {
        "device": device.name,
        "role": job.name_of(device.owner) if device.owner else None,
        "time_s": window_ns / 1e9,
        "idle_s": None if is_unknown else intervals.length(gpu.gaps(device)) / 1e9,
        "kernels": _longest(job, found, count),
        **describe_causes(job, device, count, with_source),
    }
