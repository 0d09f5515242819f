"""The processes that share a set of tables, and whether they did enough to need any."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import frames, model
from forksafe_prof._report.model import Job, Process, Thread
from forksafe_prof._report.stacks import Profile, Stack, combined

MOST_ROLES = 40
_RANKS_APART = 8
_RANK_PREFIX = re.compile(r"rank \d+( / |$)")
_IDLE_SHARE = 0.03  # of a core
_START_CPU_NS = 100 * MS_NS  # an interpreter may use this much to start and end


@dataclass
class Role:
    name: str
    processes: list[Process]

    @cached_property
    def life_ns(self) -> int:
        return sum(process.alive_ns for process in self.processes)

    @property
    def has_steps(self) -> bool:
        """Whether every process has. Only the role that stands for all the rest can be a mix."""
        return all(process.has_steps for process in self.processes)

    @cached_property
    def threads(self) -> list[tuple[Process, Thread]]:
        """Leaves out library threads that only wait, whose time would outrank all the work."""
        return [
            (process, thread)
            for process in self.processes
            for thread in process.threads
            if thread is process.main or thread is process.threads[0] or _does_something(thread)
        ]

    def profile(self, steps_only: bool = False) -> Profile:
        return combined(t.profile(p.during(model.STEPS) if steps_only else None) for p, t in self.threads)

    def line_profile(self, job: Job) -> Profile:
        return model.line_profile((thread for _, thread in self.threads), job.line_stacks)

    def is_idle(self, profile: Profile) -> bool:
        """Whether it only waited, in library code, once it had started. `profile` is its own."""
        if any(_is_main(p) or p.has_steps or p.rows(model.SPANS) for p in self.processes):
            return False
        if not profile.times and not all(process.is_helper for process in self.processes):
            return False  # nothing says whose code it ran
        starting = frames.IMPORT | frames.SPAWN
        # Just after a fork, a child is still in the user's frames that called start().
        if any(
            stack.own or _is_task(stack) for stack in profile.unmarked(starting | frames.POOL_START).times
        ):
            return False
        cpu_ns = sum(map(_cpu_ns, self.processes)) - _START_CPU_NS * len(self.processes)
        later_ns = cpu_ns - profile.marked(starting).total().all_cpu_ns
        return cpu_ns < self.life_ns / 2 and later_ns < _IDLE_SHARE * self.life_ns


def _does_something(thread: Thread) -> bool:
    profile = thread.profile()
    total = profile.total()
    is_busy = total.all_cpu_ns > total.wall_ns / 50 or total.blocked_ns < total.wall_ns / 2
    return is_busy or any(stack.own or _is_task(stack) for stack in profile.times)


def _is_main(process: Process) -> bool:
    """Whether only launchers and other programs stand above it."""
    above = process.parent
    while above and (above.is_helper or not above.is_python):
        above = above.parent
    return not above and not process.is_helper


def _is_task(stack: Stack) -> bool:
    """A pool's task or a loader's batch is work even if it is all library code, such as a download."""
    if stack.task and stack.task.file and not stack.task.marks() & (frames.RECEIVE | frames.SEND):
        return True
    return bool(stack.marks & frames.PRODUCE_BATCH) or any(
        function.short_name == "run" and function.file.endswith("concurrent/futures/thread.py")
        for function in stack.functions()
    )


def _cpu_ns(process: Process) -> int:
    """Without a CPU clock, readings of the whole process are better than a guess from functions' names."""
    if not process.has_cpu_clock and (readings := process.rows(model.CPU)):
        return int(sum((other[0] - one[0]) * one[1] / 100 for one, other in pairwise(readings)))
    return sum(thread.profile().total().cpu_ns for thread in process.threads + process.native_threads)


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
        rest = sorted(roles, key=lambda role: -role.life_ns)[MOST_ROLES - 1 :]
        left_out = set(map(id, rest))
        roles = [role for role in roles if id(role) not in left_out]
        roles.append(Role(f"{len(rest)} other roles", [p for role in rest for p in role.processes]))
    return sorted(roles, key=lambda role: (role.processes[0].is_helper, role.processes[0].rank or 0))


def _roles_named(name: str, members: list[Process]) -> list[Role]:
    """Splits off the processes that do not step, since they do other work than those that do."""
    groups = [p for p in members if p.has_steps], [p for p in members if not p.has_steps]
    roles = [
        Role(group[0].role if len({p.role for p in group}) == 1 else name, group) for group in groups if group
    ]
    if len(roles) == 2 and roles[0].name == roles[1].name:
        roles[1].name += " (no steps)"
    return roles
