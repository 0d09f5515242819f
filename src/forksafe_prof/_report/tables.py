"""Where each role's time went."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.findings import gpu, starvation
from forksafe_prof._report.frames import NATIVE_THREADS, Function
from forksafe_prof._report.memory import describe_memory
from forksafe_prof._report.model import Device, Job, Process, Thread
from forksafe_prof._report.sources import source_of
from forksafe_prof._report.stacks import Profile, Stack, Time, combined, native_left_over
from forksafe_prof._spool.sample import WAITS

MOST_ROLES = 40
_RANKS_APART = 8
_RANK_PREFIX = re.compile(r"rank \d+( / |$)")
_THREAD_NUMBER = re.compile(r"\d+$")
# A stack belongs to the first phase whose mark it has: a collective inside forward() is a collective.
_PHASES = {
    frames.COMPILE: "compile",
    frames.COLLECTIVE: "collectives",
    frames.GPU_SYNC: "wait for GPU",
    frames.OPTIMIZER: "optimizer",
    frames.BACKWARD: "backward",
    frames.FORWARD: "forward",
}


@dataclass
class Role:
    name: str
    processes: list[Process] = field(default_factory=list)

    @property
    def steps(self) -> int:
        """Zero unless every process steps. Only the role that stands for all the rest can be a mix."""
        if not all(process.step_ns for process in self.processes):
            return 0
        return sum(len(process.rows(model.STEPS)) for process in self.processes)

    def threads(self) -> Iterator[tuple[Process, Thread]]:
        """Leaves out library threads that only wait, whose time would outrank all the work."""
        for process in self.processes:
            for thread in process.threads:
                if thread is process.main or thread is process.threads[0] or _does_something(thread):
                    yield process, thread

    def profile(self, steps_only: bool = False) -> Profile:
        return combined(t.profile(p.during(model.STEPS) if steps_only else None) for p, t in self.threads())

    def line_profile(self, job: Job, steps_only: bool) -> Profile:
        return combined(
            thread.line_profile(job.line_stacks, process.during(model.STEPS) if steps_only else None)
            for process, thread in self.threads()
        )


def _does_something(thread: Thread) -> bool:
    profile = thread.profile()
    total = profile.total()
    return total.all_cpu_ns > total.wall_ns / 50 or any(stack.own for stack in profile.times)


def roles_of(job: Job) -> list[Role]:
    """Processes of one kind go together, except that a few ranks stay apart."""
    processes = [process for process in job.processes if process.is_python and process.life_ns]
    apart = len({process.rank for process in processes} - {None}) <= _RANKS_APART
    found: defaultdict[str, list[Process]] = defaultdict(list)
    for process in processes:
        prefix = _RANK_PREFIX.match(process.role) if apart else None
        found[prefix[0] + process.family.partition(" / ")[2] if prefix else process.family].append(process)
    roles = [role for name, members in found.items() for role in _roles_named(name, members)]
    if len(roles) > MOST_ROLES:
        rest = sorted(roles, key=lambda role: -sum(p.life_ns for p in role.processes))[MOST_ROLES - 1 :]
        left_out = set(map(id, rest))
        roles = [role for role in roles if id(role) not in left_out]
        roles.append(Role(f"{len(rest)} other roles", [p for role in rest for p in role.processes]))
    return sorted(roles, key=lambda role: (role.processes[0].is_helper, role.processes[0].rank or 0))


def _roles_named(name: str, members: list[Process]) -> list[Role]:
    """Splits off the processes that do not step: a role that steps is measured only over its steps."""
    groups = [p for p in members if p.step_ns], [p for p in members if not p.step_ns]
    roles = [
        Role(group[0].role if len({p.role for p in group}) == 1 else name, group) for group in groups if group
    ]
    if len(roles) == 2 and roles[0].name == roles[1].name:
        roles[1].name += " (no steps)"
    return roles


def describe_role(job: Job, role: Role, count: int, with_source: bool) -> dict[str, Any]:
    """A role that steps is measured over its whole steps, which leaves out its start."""
    steps = role.steps
    profile = role.profile(steps_only=bool(steps))
    whole_ns = sum(process.step_ns if steps else process.life_ns for process in role.processes)
    own, total = profile.by_self(), profile.by_total()
    # Frames such as Thread.run are in every stack, and say nothing.
    outer = [function for function in total if function.is_own_code()] or list(total)
    sources = sorted({process.source for process in role.processes} - {""})
    native = _native_threads(role, bool(steps))
    native_ns = sum(time.cpu_ns for time in native.values())
    if left_over := native_left_over(native_ns, own.values()):
        own[NATIVE_THREADS] = total[NATIVE_THREADS] = left_over
    inner = sorted(own, key=lambda function: -_weight_ns(own[function]))
    return {
        "role": role.name,
        "pids": [process.pid for process in role.processes],
        "time_s": whole_ns / 1e9,
        "sources": sources,
        "running_is_measured": all(process.has_cpu_clock for process in role.processes if process.threads),
        "steps": _describe_steps(job, role, whole_ns) if steps else None,
        "by_self": [_row(function, own, total) for function in inner[:count]],
        "by_total": [_row(function, own, total) for function in outer[:count]],
        "by_line": _describe_lines(role, role.line_profile(job, bool(steps)), count, with_source),
        "native_running_s": native_ns / 1e9,
        "native_threads": [
            {"name": name, "count": time.visits, "running_s": time.cpu_ns / 1e9}
            for name, time in islice(native.items(), count)
        ],
        "memory": describe_memory(role.processes),
        "spans": _describe_spans(job, role, count),
    }


def _weight_ns(time: Time) -> int:
    return max(time.wall_ns, time.all_cpu_ns)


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


def _describe_lines(role: Role, profile: Profile, count: int, with_source: bool) -> list[dict[str, Any]]:
    """First the lines where time was spent, then the user's lines that only led to those.

    For this order, the time in a library is spent at the user's line that called it, which they can change.
    The library's own line tells of that time again, so it counts half.
    """
    own, total, owned = profile.by_self(), profile.by_total(), profile.by(_users_line)
    least_ns = profile.total().wall_ns / 100

    def rank(line: Function) -> tuple[int, int]:
        is_users = line.is_own_code()
        spent_ns = _weight_ns(owned.get(line, Time())) if is_users else _weight_ns(own[line]) // 2
        return spent_ns * (spent_ns >= least_ns), _weight_ns(total[line]) if is_users else spent_ns

    known = (line for line in total if line.line and (line in own or line.is_own_code()))
    lines = sorted(known, key=rank, reverse=True)[:count]
    texts = source_of(lines, role.processes) if with_source else {}
    return [_row(line, own, total) | {"source": texts.get(line)} for line in lines]


def _users_line(stack: Stack) -> list[Function]:
    """The innermost, if any. `Stack.own` alone would give a wait for a batch to the loader's frame."""
    while stack.parent and stack.own and not stack.own.is_own_code():
        stack = stack.parent
    return [stack.own] if stack.own else []


def _native_threads(role: Role, steps_only: bool) -> dict[str, Time]:
    """By name, the busiest first. `visits` counts the threads."""
    found: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
    for process in role.processes:
        for thread in process.native_threads:
            cpu_ns = thread.profile(process.during(model.STEPS) if steps_only else None).total().cpu_ns
            found[_THREAD_NUMBER.sub("*", thread.name)].append((thread.name, cpu_ns))
    times = {
        family if len(dict(threads)) > 1 else threads[0][0]: Time(
            0, sum(ns for _, ns in threads), len(threads)
        )
        for family, threads in found.items()
    }
    return dict(sorted(times.items(), key=lambda item: -item[1].cpu_ns))


def _describe_steps(job: Job, role: Role, whole_ns: int) -> dict[str, Any]:
    split: defaultdict[str, int] = defaultdict(int)
    for process in role.processes:
        if process.step_ns:
            by_span = _split_by_span(job, process)
            covers = sum(by_span.values()) >= process.step_ns / 2
            for name, ns in (by_span if covers else _split_by_phase(process)).items():
                split[name] += ns
    parts = sorted(split.items(), key=lambda part: -part[1])[:8]
    parts.append(("other", whole_ns - sum(ns for _, ns in parts)))
    return {
        "count": role.steps,
        "mean_s": whole_ns / role.steps / 1e9,
        "longest_s": max(row[1] - row[0] for p in role.processes for row in p.rows(model.STEPS)) / 1e9,
        "split": [{"name": name, "time_s": ns / 1e9} for name, ns in parts if ns >= whole_ns / 200],
    }


def _split_by_span(job: Job, process: Process) -> dict[str, int]:
    """By the outermost spans that the user put on the main thread, within steps."""

    def outermost() -> Iterator[tuple[int, int, int]]:
        until_ns = None
        for start, end, number, tid in process.rows(model.SPANS):
            is_part = tid == main and number not in around and end - start < process.step_ns
            if is_part and (until_ns is None or start >= until_ns):
                until_ns = end
                yield start, end, number

    main = str(process.facts.get("os_pid", process.pid))
    around = _around_steps(process)
    split: defaultdict[int, int] = defaultdict(int)
    for start, end, row in intervals.pieces(outermost(), process.during(model.STEPS)):
        split[row[2]] += end - start
    functions = job.stacks.functions
    if all(functions[number].marks() for number in split):  # they are ours or torch's, and cover only parts
        return {}
    return {functions[number].name: ns for number, ns in split.items()}


def _around_steps(process: Process) -> set[int]:
    """Spans such as an epoch, which hold a whole step and more. By name, as the capture may cut one short."""
    found = set()
    steps = iter(process.rows(model.STEPS))
    step = next(steps, None)
    for start, end, number, _ in process.rows(model.SPANS):
        while step and step[0] < start:
            step = next(steps, None)
        if step and step[1] <= end and end - start >= 1.5 * (step[1] - step[0]):
            found.add(number)
    return found


def _split_by_phase(process: Process) -> dict[str, int]:
    """By the parts of a training step, and outside those by the user's larger functions."""
    split = defaultdict(int, {"wait for data": intervals.length(starvation.waits(process))})
    own: defaultdict[str, int] = defaultdict(int)
    rest = intervals.without(process.during(model.STEPS), starvation.waits(process))
    for stack, time in process.profile(rest).times.items():
        if phase := next((name for mark, name in _PHASES.items() if stack.marks & mark), None):
            split[phase] += time.wall_ns
        elif stack.own:
            own[stack.own.name] += time.wall_ns
    return split | {name: ns for name, ns in own.items() if ns >= process.step_ns / 20 and name not in split}


def _describe_spans(job: Job, role: Role, count: int) -> list[dict[str, Any]]:
    found: defaultdict[int, Time] = defaultdict(Time)
    for process in role.processes:
        for start, end, number, _ in process.rows(model.SPANS):
            time = found[number]
            time.wall_ns += end - start
            time.visits += 1
    return _longest(job, found, count)


def _longest(job: Job, found: dict[int, Time], count: int) -> list[dict[str, Any]]:
    return [
        {"name": job.stacks.functions[number].name, "count": time.visits, "time_s": time.wall_ns / 1e9}
        for number, time in sorted(found.items(), key=lambda item: -item[1].wall_ns)[:count]
    ]


def describe_device(job: Job, device: Device, count: int) -> dict[str, Any]:
    found: defaultdict[int, Time] = defaultdict(Time)
    for start, end, number, _ in device.work:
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
    }
