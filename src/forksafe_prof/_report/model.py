"""A trace as the findings see it. Times are nanoseconds, and rows begin with a start and an end."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from forksafe_prof._report import frames, intervals
from forksafe_prof._report.frames import Function
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.rows import Row, Rows, Store
from forksafe_prof._report.stacks import Profile, Stacks

# The kinds of rows that a process has. A row is a start and an end, then any columns that are noted here.
STEPS = "steps"  # whole ones only
UNFINISHED_STEPS = "unfinished steps"  # no step() ended them before the recording did
STEP_NUMBERS = "step numbers"  # of every step, whole or not: then its number
BATCH_WAITS = "batch waits"  # of any thread; then the tid, and the loader's name if the trace has it
BATCHES = "batches"
COLLECTIVES = "collectives"
COLLECTIONS = "collections"  # then the generation, how many objects were freed, and the thread's id
FORKS = "forks"
COMPILING = "compiling"
COMPILE_SUBMITS = "compile submits"
COMPILE_TASKS = "compile tasks"  # the spans called "compile job"
COMPILERS = "compilers"  # then the number of the name
SAVES = "saves"  # of operators, by us
SPANS = "spans"  # then the number of the name, and the tid
SOURCES = "sources"  # only a file and its SHA-256, which is empty if it is not known
CPU = "CPU (%)"  # only a time and a value, as for each of `conventions.MEMORY_COUNTERS`

# Where stacks come from, best first.
CALLS, SAMPLES, OPERATORS = "calls", "samples", "operators"

# A row of `Process.activity` is a slice as `Stacks.flatten` takes it, then one of these kinds, and then:
OPERATOR = 0  # its External id, its inputs' shapes as text, and its number in `Job.line_stacks` or 0
GPU_CALL = 1  # its operator's External id, and the correlation id that it shares with the work it launched
SPAN = 2
NO_ID = -1
NAME, KIND, EXTERNAL_ID, SHAPES, CALLERS = 3, 6, 7, 8, 9  # its columns
CORRELATION = 8  # for a call, in place of the shapes

MAIN_THREAD = "MainThread"
_MOST_PROGRAMS = 16

_STACK, LINE_STACK, _NATIVE, WAIT = 2, 4, 5, 6  # columns of Thread.states
TASKS, WOKE = 9, 10

_RANK = re.compile(r"rank (\d{1,9})")
_NUMBER = re.compile(r"(?<![A-Za-z\d.])\d+(:\d+)*(?![\w.])")
_LOADER = re.compile(r"(?:.* / )?loader \d+(?: \((.*)\))?", re.DOTALL)
_HELPERS = re.compile(r"(^|/ )(launcher|resource tracker|fork server|compile sidecar|compile worker( \d+)?)$")


class Coarse(NamedTuple):
    """A stretch in which one sample stands for each period. It shows shares of time, but no durations."""

    start_ns: int
    end_ns: int
    period_ns: int


class LeftOut(NamedTuple):
    """The short events of one name that were thinned out of a stretch. Later ones are all there."""

    start_ns: int
    end_ns: int
    category: str
    name: str
    events: int
    total_ns: int
    shorter_than_ns: int


class Totals(NamedTuple):
    """All of a thread's time in the coarse stretch, which its states there only give a sample of."""

    until_ns: int
    rows: Rows  # the stack, the stack by lines and the wait, as in a state; wall, CPU and native time


def _pieces(rows: Iterable[Row], windows: Iterable[Interval] | None) -> Iterator[tuple[int, int, Row]]:
    if windows is None:
        return ((row[0], row[1], row) for row in rows)
    if isinstance(windows, Rows) and (first := next(iter(rows), None)):
        # Without this, each of thousands of short-lived workers would read all the earlier windows.
        windows = windows.since(first[0])
    return intervals.pieces(rows, windows)


@dataclass(eq=False)
class Thread:
    name: str
    stacks: Stacks
    segments: Rows  # stretches with one stack: start, end, the stack's number, CPU time
    has_cpu_clock: bool
    key: str  # see Process.key_of
    whole: "Thread | None" = field(default=None, kw_only=True)  # in a stretch: what it was clipped from
    marks: int = 0  # of all its stacks
    # The segments in finer stretches, if the trace has states. After those four columns: the stack's number
    # in `Job.line_stacks` (0 if it has no lines), native CPU time, the wait, its subject, holds_gil, how
    # many tasks its event loop had (0 if that is unknown), and when it last woke (else the start).
    states: Rows | tuple[()] = ()
    totals: Totals | None = None  # a stretch has them only if it holds all of the blurred time
    count: int = 1  # how many threads are folded into it
    _whole_profile: Profile | None = field(default=None, init=False)

    def profile(self, windows: Iterable[Interval] | None = None) -> Profile:
        """Without windows, it may be shared: do not add to it."""
        if windows is not None:
            return self._profile(windows)
        if (found := self._whole_profile) is None:
            found, store = self._profile(None), self.segments.store
            if len(found.times) < store.room_for_profiles:
                store.room_for_profiles -= len(found.times) + 1
                self._whole_profile = found
        return found

    def _profile(self, windows: Iterable[Interval] | None) -> Profile:
        if self.states or self.totals:
            return self._add_states(Profile(), windows, self.stacks, _STACK)
        found, stacks = Profile(self.has_cpu_clock), self.stacks.all
        for start, end, stack, cpu_ns in self.within(windows):
            time = found.times[stacks[stack]]
            time.wall_ns += end - start
            time.cpu_ns += cpu_ns
            time.visits += 1
        return found

    def line_profile(self, line_stacks: Stacks, windows: Iterable[Interval] | None = None) -> Profile:
        """Its functions' `line` is the one that was running."""
        return line_profile([self], line_stacks, windows)

    def _add_states(
        self, found: Profile, windows: Iterable[Interval] | None, stacks: Stacks, column: int
    ) -> Profile:
        states: Iterable[Row] = self.states
        times, numbered = found.times, stacks.all
        if self.totals and windows is None:
            until_ns = self.totals.until_ns
            states = (row for row in states if row[0] >= until_ns)
            for stack, lines, wait, wall_ns, cpu_ns, native_ns in self.totals.rows:
                time = times[numbered[stack if column == _STACK else lines]]
                time.wall_ns += wall_ns
                time.cpu_ns += cpu_ns
                time.native_ns += native_ns
                time.add_wait(wait, wall_ns - cpu_ns)
        last_end = last_number = None
        for start, end, row in _pieces(states, windows):
            number, cpu_ns, native_ns, wall_ns = row[column], row[3], row[_NATIVE], end - start
            if wall_ns != (whole_ns := row[1] - row[0]):
                cpu_ns, native_ns = cpu_ns * wall_ns // whole_ns, native_ns * wall_ns // whole_ns
            time = times[numbered[number]]
            time.wall_ns += wall_ns
            time.cpu_ns += cpu_ns
            time.native_ns += native_ns
            if wall_ns > cpu_ns:
                time.add_wait(row[WAIT], wall_ns - cpu_ns)
            if start != last_end or number != last_number:
                time.visits += 1
            last_end, last_number = end, number
        return found

    def within(self, windows: Iterable[Interval] | None) -> Iterator[Row]:
        if windows is None:
            return iter(self.segments)
        return (
            (start, end, row[2], row[3] * (end - start) // (row[1] - row[0]))
            for start, end, row in _pieces(self.segments, windows)
        )

    def marked(self, marks: int) -> Iterator[Interval]:
        stacks, segments = self.stacks.all, self.segments if self.marks & marks else ()
        return intervals.union(row for row in segments if stacks[row[2]].marks & marks)

    @cached_property
    def runs_a_model(self) -> bool:
        """A dataset's transforms can be modules too, and do not count."""
        marks = frames.FORWARD | frames.BACKWARD | frames.OPTIMIZER
        return any(intervals.without(self.marked(marks), self.marked(frames.WAIT_FOR_BATCH)))


def line_profile(
    threads: Iterable[Thread], line_stacks: Stacks, windows: Iterable[Interval] | None = None
) -> Profile:
    found = Profile()
    for thread in threads:
        thread._add_states(found, windows, line_stacks, LINE_STACK)
    return found.where(lambda stack: stack.parent)


@dataclass(eq=False)
class Process:
    pid: int | str
    store: Store
    facts: dict[str, Any] = field(default_factory=dict)  # its entry in the trace's `fsprof` object
    role: str = ""
    host: str = ""
    start_ns: int = 0
    end_ns: int = 0
    is_python: bool = True
    parent: "Process | None" = None
    children: "list[Process]" = field(default_factory=list)
    threads: list[Thread] = field(default_factory=list)  # the main one first
    native_threads: list[Thread] = field(default_factory=list)  # they have only states, with stack 0
    source: str = ""
    has_cpu_clock: bool = False
    kinds: dict[str, Rows] = field(default_factory=dict)
    activity: dict[str, Rows] = field(default_factory=dict)  # by tid: operators, spans and calls to a GPU
    thread_keys: dict[str, str] = field(default_factory=dict)  # by tid
    step_key: str | None = None  # of the thread that steps, which Kineto's traces tell and ours do not
    coarse: Coarse | None = None
    left_out: list[LeftOut] = field(default_factory=list)
    memos: dict[str, Any] = field(default_factory=dict, init=False)  # what is derived, and is no rows
    whole: "Process | None" = None  # in a stretch: what it was clipped from

    @property
    def recorded(self) -> Interval:
        """When its recording began and ended, which may be outside the stretch that is reported on."""
        whole = self.whole or self
        return whole.start_ns, whole.end_ns

    @property
    def count(self) -> int:
        """How many workers it stands for. Folded ones ran one after another, with gaps between."""
        folded = self.facts.get("folded")
        return folded if type(folded) is int and 1 < folded < 10**12 else 1

    def key_of(self, tid: str) -> str:
        """Identifies a tid's thread. In our traces a thread has many tids, so the key is its name."""
        return self.thread_keys.get(tid, f"thread {tid}")

    def add(self, kind: str, row: Row, size: int = 1) -> None:
        rows = self.kinds.get(kind)
        if rows is None:
            rows = self.kinds[kind] = Rows(self.store)
        rows.add(row, size)

    def rows(self, kind: str) -> Rows | tuple[()]:
        return self.kinds.get(kind, ())

    def remember(self, kind: str, compute: Callable[[], Iterable[Row]]) -> Rows:
        """Rows that are derived from others, computed on first use."""
        if kind not in self.kinds:
            rows = compute()
            self.kinds[kind] = rows if isinstance(rows, Rows) else Rows(self.store, rows)
        return self.kinds[kind]

    def during(self, kind: str) -> Iterator[Interval]:
        return intervals.union(self.rows(kind))

    @property
    def life_ns(self) -> int:
        return self.end_ns - self.start_ns

    @cached_property
    def blurred(self) -> Coarse | None:
        """The coarse stretch, less an end in which no thread changed or woke: that is known as well as ever.

        An idle process writes nothing, so its coarse stretch can reach the very end of the recording.
        """
        if self.whole:
            found = self.whole.blurred
            start_ns, end_ns = (max(found[0], self.start_ns), min(found[1], self.end_ns)) if found else (0, 0)
        elif found := self.coarse:
            rows = (row for thread in self.threads for row in thread.states if row[0] < found.end_ns)
            last_ns = max((row[WOKE] for row in rows), default=found.end_ns)
            start_ns, end_ns = found.start_ns, min(found.end_ns, last_ns + found.period_ns)
        return Coarse(start_ns, end_ns, found.period_ns) if found and start_ns < end_ns else None

    def fine_rows(self, thread: Thread) -> Iterator[Row]:
        """The thread's states, or else its segments, from when they have true lengths."""
        coarse = self.blurred
        return (row for row in thread.states or thread.segments if not coarse or row[0] >= coarse.end_ns)

    def alive(self) -> Iterable[Interval]:
        """Between folded workers, none was."""
        if self.count > 1 and self.threads:
            return intervals.union(self.threads[0].segments)
        return [(self.start_ns, self.end_ns)]

    @cached_property
    def alive_ns(self) -> int:
        return self.threads[0].profile().total().wall_ns if self.count > 1 and self.threads else self.life_ns

    @cached_property
    def step_ns(self) -> int:
        return intervals.length(self.during(STEPS))

    @property
    def has_steps(self) -> bool:
        return bool(self.step_ns or self.rows(UNFINISHED_STEPS))

    @cached_property
    def rank(self) -> int | None:
        found = _RANK.fullmatch(self.role)
        rank = int(found[1]) if found else self.facts.get("rank")
        return rank if type(rank) is int else None

    @cached_property
    def family(self) -> str:
        """Its role with each number replaced by `*`, which processes of one kind have in common."""
        return _NUMBER.sub("*", self.role)

    @cached_property
    def target(self) -> Function | None:
        """What multiprocessing started it to run. A fork can also show its parent's; the longest counts."""
        profile = self.threads[0].profile() if self.threads else Profile()
        return next(iter(profile.by(lambda stack: filter(None, [stack.target]))), None)

    @property
    def is_loader(self) -> bool:
        return self.loader_name is not None

    @cached_property
    def loader_name(self) -> str | None:
        """Of the DataLoader that it works for. The first that had workers in its process has an empty one."""
        found = _LOADER.fullmatch(self.role)
        return found[1] or "" if found else None

    @property
    def is_helper(self) -> bool:
        return bool(_HELPERS.search(self.role))

    @cached_property
    def main(self) -> Thread | None:
        """The thread that runs the loop: the main one, unless the trace shows that another does."""
        if len(self.threads) < 2 or not (self.step_ns or self.rows(BATCH_WAITS)):
            return self.threads[0] if self.threads else None
        if told := [thread for thread in self.threads if thread.key == self.step_key]:
            return told[0]
        takers = {self.key_of(row[2]) for row in self.rows(BATCH_WAITS)}
        if self.threads[0].key in takers or self.threads[0].runs_a_model:
            return self.threads[0]
        if trainers := [thread for thread in self.threads if thread.key in takers and thread.runs_a_model]:
            return trainers[0]

        def in_loop(thread: Thread) -> Profile:
            return thread.profile(self.during(STEPS) if self.step_ns else None)

        first = in_loop(self.threads[0])
        if not all(stack.function.file.endswith("threading.py") for stack in first.times):
            return self.threads[0]
        # It waits for a queue or a peer, as part of its steps.
        if any(stack.marks & ~(frames.THREAD_JOIN | frames.SIGNAL) for stack in first.times):
            return self.threads[0]
        # A library's thread, such as the one that pins batches, can use more CPU than a starved loop.
        working = [t for t in self.threads[1:] if takers and any(stack.own for stack in in_loop(t).times)]
        return max(
            working or self.threads,
            key=lambda thread: in_loop(thread).unmarked(frames.WAIT_FOR_BATCH).total().cpu_ns,
        )

    @property
    def runs_a_model(self) -> bool:
        return self.main is not None and self.main.runs_a_model

    @cached_property
    def batch_waits(self) -> Rows:
        """The loop's own waits for a batch, each with its loader. A prefetching thread's cost nothing."""
        key, main = self.step_key or MAIN_THREAD, self.main
        # With no stacks, a thread that prefetches can be the only one that has a row.
        if main and not self.step_key and (main is not self.threads[0] or main.runs_a_model):
            key = main.key
        # With operators, torch's own range stands beside each of our spans, and does not name the loader.
        are_named = any(row[3] for row in self.rows(BATCH_WAITS))
        waits = (
            row for row in self.rows(BATCH_WAITS) if self.key_of(row[2]) == key and bool(row[3]) == are_named
        )
        return Rows(self.store, ((start, end, loader) for start, end, _, loader in waits))

    def profile(self, windows: Iterable[Interval] | None = None) -> Profile:
        return self.main.profile(windows) if self.main else Profile()

    def marked(self, marks: int) -> Iterator[Interval]:
        return self.main.marked(marks) if self.main else iter(())

    @cached_property
    def last_sample_ns(self) -> int:
        """Of its first thread."""
        return (intervals.extent(self.threads[0].segments) or (0, self.end_ns))[1]

    @cached_property
    def programs(self) -> "list[Process]":
        """Its children that are not Python, in order of start."""
        return sorted((child for child in self.children if not child.is_python), key=attrgetter("start_ns"))

    def program_during(self, start_ns: int, end_ns: int) -> "Process | None":
        """Of the last few to start, the one that ran for most of that time."""
        last = bisect_left(self.programs, end_ns, key=attrgetter("start_ns"))
        shared_ns = {
            program: min(program.end_ns, end_ns) - max(program.start_ns, start_ns)
            for program in self.programs[max(last - _MOST_PROGRAMS, 0) : last]
        }
        return max((p for p in shared_ns if shared_ns[p] > 0), key=shared_ns.__getitem__, default=None)

    def descendants(self) -> "list[Process]":
        found = list(self.children)
        for process in found:
            found += process.children
        return found


@dataclass(eq=False)
class Device:
    """One GPU's work for one process."""

    name: str
    owner: Process | None
    # Then the name's number, whether it is a collective, its correlation id, and whether it is a copy.
    work: Rows
    uuid: str = ""  # if the trace has it
    shared: Rows | None = None  # when it works for anyone, if other processes use it too
    # From then on, some of its work may not be in the trace, so a gap may not be idle time.
    known_until_ns: int = 2**80
    active: Interval | None = None  # in a stretch: its part of the time from the first work to the last

    @cached_property
    def busy_ns(self) -> int:
        return intervals.length(intervals.union(self.work))


@dataclass(eq=False)
class Job:
    """The user's job, as far as the files show it."""

    files: list[str]
    stacks: Stacks
    line_stacks: Stacks  # in which a function's `line` is the one that was running
    processes: list[Process]
    devices: list[Device]
    hosts: list[dict[str, Any]]
    start_ns: int
    end_ns: int
    store: Store
    whole: "Job | None" = None  # in a stretch: what it was clipped from
    steps: tuple[int, int] | None = None  # the first and the last, if the stretch was chosen by steps

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns

    def on_work(self) -> None:
        """For a long pass that reads no rows: shows progress, and may raise to give up."""
        self.store.on_work()

    @cached_property
    def has_many_hosts(self) -> bool:
        return len({process.host for process in self.processes}) > 1

    def name_of(self, process: Process) -> str:
        is_enough = not self.has_many_hosts or not process.host or f"({process.host})" in process.role
        return process.role if is_enough else f"{process.role} on {process.host}"


def by_family(processes: Iterable[Process]) -> list[list[Process]]:
    families: dict[str, list[Process]] = {}
    for process in processes:
        families.setdefault(process.family, []).append(process)
    return list(families.values())


def by_work(processes: Iterable[Process]) -> list[list[Process]]:
    """Families, split by target: unnamed children are all `Process-N`, whatever they do."""
    found = []
    for family in by_family(processes):
        groups: dict[Function | None, list[Process]] = {}
        for process in family:
            groups.setdefault(process.target, []).append(process)
        # A process that was never sampled in its target stays with the family, if that has only one.
        found += list(groups.values()) if len(groups.keys() - {None}) > 1 else [family]
    return found


def name_of_family(processes: list[Process]) -> str:
    return processes[0].role if len({process.role for process in processes}) == 1 else processes[0].family
