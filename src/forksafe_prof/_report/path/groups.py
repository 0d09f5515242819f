"""Threads that do the same work: a pool's workers, a pipeline's stage, or a thread on its own."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.frames import Function
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job, Process, Thread
from forksafe_prof._report.stacks import Stack

_EXECUTOR_THREAD = re.compile(r"(.+)_\d+")
_UNNAMED = re.compile(r"[Tt]hread[- ][\d*]")
_NUMBERS = re.compile(r"\d+")


@dataclass(eq=False)
class Member:
    process: Process
    thread: Thread
    start_ns: int
    end_ns: int
    group: "Group" = field(init=False, repr=False)

    @property
    def is_first_thread(self) -> bool:
        return self.thread is self.process.threads[0]

    def __str__(self) -> str:
        return self.process.role if self.is_first_thread else f"{self.thread.name} of {self.process.role}"


@dataclass(eq=False)
class Group:
    members: list[Member]
    entry: Function | None  # what they were started to run

    def __post_init__(self) -> None:
        for member in self.members:
            member.group = self

    @cached_property
    def processes(self) -> list[Process]:
        return list(dict.fromkeys(member.process for member in self.members))

    @property
    def are_processes(self) -> bool:
        return self.members[0].is_first_thread

    def has_mark(self, marks: int) -> bool:
        return any(member.thread.marks & marks for member in self.members)

    @cached_property
    def life(self) -> Interval:
        return min(member.start_ns for member in self.members), max(member.end_ns for member in self.members)

    @cached_property
    def size(self) -> int:
        """The most that lived at one time."""
        edges = sorted(edge for m in self.members for edge in ((m.start_ns, 1), (m.end_ns, -1)))
        return max((count for _, _, count in intervals.levels(edges)), default=1)

    @cached_property
    def name(self) -> str:
        roles = model.name_of_family(self.processes)
        if self.are_processes:
            return roles
        names = {member.thread.name for member in self.members}
        name = min(names) if len(names) == 1 else _thread_family(min(names)).replace("#", "*")
        if self.entry and self.entry.is_own_code() and _UNNAMED.match(name):
            name = self.entry.name
        process = self.processes[0]
        return f"{name} of {roles}" if process.parent or process.children else name

    def __str__(self) -> str:
        if self.size == 1:
            return self.name if self.are_processes else f"thread {self.name}"
        return f"{self.size} {'workers' if self.are_processes else 'threads'} ({self.name})"


def parent_of(process: Process) -> Process | None:
    """The process that it works for. A fork server, or a shell in between, only starts it."""
    parent = process.parent
    while parent and (not parent.threads or (parent.role.endswith("fork server") and parent.parent)):
        parent = parent.parent
    return parent


def top_of(process: Process) -> Process:
    while process.parent:
        process = process.parent
    return process


def groups_of(job: Job) -> list[Group]:
    siblings: dict[tuple[Process | None, bool], list[Process]] = {}
    for process in job.processes:
        if process.threads:
            # The ranks of a job work together, whichever launcher or host each has.
            kind = (parent_of(process), bool(process.step_ns)) if process.rank is None else (None, True)
            siblings.setdefault(kind, []).append(process)
    groups: list[Group] = []
    for processes in (found for children in siblings.values() for found in model.by_work(children)):
        firsts = [Member(p, p.threads[0], p.start_ns, p.end_ns) for p in processes]
        groups += _by_stage(firsts, next(filter(None, (process.target for process in processes)), None))
        others: dict[tuple[Function | None, str], list[Member]] = {}
        for process in processes:
            for thread in process.threads[1:]:
                if life := intervals.extent(thread.segments):
                    entry = _entry_of(thread)
                    # Only their names tell one library pool from another.
                    key = entry, "" if entry and entry.is_own_code() else _thread_family(thread.name)
                    others.setdefault(key, []).append(Member(process, thread, *life))
        for (entry, _), members in others.items():
            groups += _by_stage(members, entry)
    return groups


def _thread_family(name: str) -> str:
    found = _EXECUTOR_THREAD.fullmatch(name)
    return f"{found[1]}_#" if found else _NUMBERS.sub("#", name)


def _entry_of(thread: Thread) -> Function | None:
    for row in thread.segments:
        functions = thread.stacks.all[row[2]].functions()
        if functions[0].file:  # a torn stack begins with a frame that has none
            for function in functions:
                if not function.is_in("threading.py"):
                    return function
    return None


def _by_stage(members: list[Member], entry: Function | None) -> Iterator[Group]:
    """Splits stages that share one loop, as in `Thread(target=stage, args=(resize, inbox, outbox))`."""
    uses_queues = any(member.thread.marks & frames.TRANSFER for member in members)
    if len(members) > 1 and entry and entry.is_own_code() and uses_queues:
        callee = cache(partial(_called_by, entry))
        called = {m: Counter(filter(None, map(callee, m.thread.profile().times))) for m in members}
        usual = {
            member: max(counts, key=counts.__getitem__, default=None) for member, counts in called.items()
        }
        stages = set(usual.values()) - {None}
        if len(stages) > 1 and all(len(stages & set(one)) <= 1 for one in called.values()):
            for stage in dict.fromkeys(usual.values()):
                yield Group([member for member in members if usual[member] == stage], stage or entry)
            return
    yield Group(members, entry)


def _called_by(entry: Function, stack: Stack) -> Function | None:
    own = [function for function in stack.functions() if function.is_own_code()]
    return own[own.index(entry) + 1] if entry in own[:-1] and not stack.marks & frames.TRANSFER else None
