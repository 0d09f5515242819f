"""Where each role's time went."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.findings import gpu, starvation
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Device, Job, Process, Thread
from forksafe_prof._report.stacks import Profile, Time, combined

MOST_ROLES = 40
_RANKS_APART = 8
_RANK_PREFIX = re.compile(r"rank \d+( / |$)")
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


def _does_something(thread: Thread) -> bool:
    profile = thread.profile()
    total = profile.total()
    return total.cpu_ns > total.wall_ns / 50 or any(stack.own for stack in profile.times)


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


def describe_role(job: Job, role: Role, count: int) -> dict[str, Any]:
    """A role that steps is measured over its whole steps, which leaves out its start."""
    steps = role.steps
    profile = role.profile(steps_only=bool(steps))
    whole_ns = sum(process.step_ns if steps else process.life_ns for process in role.processes)
    own, total = profile.by_self(), profile.by_total()
    # Frames such as Thread.run are in every stack, and say nothing.
    outer = [function for function in total if function.is_own_code()] or list(total)
    sources = sorted({process.source for process in role.processes} - {""})

    def row(function: Function) -> dict[str, Any]:
        times = {"self": own.get(function, Time()), "total": total[function]}
        return function._asdict() | {name: _seconds(time) for name, time in times.items()}

    return {
        "role": role.name,
        "pids": [process.pid for process in role.processes],
        "time_s": whole_ns / 1e9,
        "sources": sources,
        "running_is_measured": all(process.has_cpu_clock for process in role.processes if process.threads),
        "steps": _describe_steps(job, role, whole_ns) if steps else None,
        "by_self": [row(function) for function in islice(own, count)],
        "by_total": [row(function) for function in outer[:count]],
        "spans": _describe_spans(job, role, count),
    }


def _seconds(time: Time) -> dict[str, float]:
    return {"running_s": time.cpu_ns / 1e9, "waiting_s": (time.wall_ns - time.cpu_ns) / 1e9}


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
    return {
        "device": device.name,
        "role": job.name_of(device.owner) if device.owner else None,
        "time_s": intervals.length(gpu.window(device)) / 1e9,
        "idle_s": intervals.length(gpu.gaps(device)) / 1e9,
        "kernels": _longest(job, found, count),
    }
