"""Workers that have nothing to do: because the parent is busy, or the tasks are uneven."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import takewhile

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import frames, intervals, model, thinned
from forksafe_prof._report.findings import chains, startup
from forksafe_prof._report.findings.finding import (
    Cause,
    Finding,
    cause_in,
    duration,
    mostly_waits,
    percent,
    task_of,
)
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Process
from forksafe_prof._report.path.activity import Activity, activity_of
from forksafe_prof._report.path.following import CriticalPath, total_ns
from forksafe_prof._report.path.groups import Group, Member, parent_of
from forksafe_prof._report.rows import Row, Rows
from forksafe_prof._report.stacks import Stack, combined

_LEAST_SHARE = 0.35
_LEAST_UNEVEN_SHARE = 0.28  # with two workers, at most half can be lost
_LEAST_JOB_SHARE = 0.1
_LEAST_PART = 0.1  # of the busiest worker's work
_LEAST_NS = 200 * MS_NS
_LONG_TASK_NS = 50 * MS_NS
_AWAITS_REQUESTS = ("accept", "select", "poll")
_TASKS = frames.POOL_WORKER | frames.THREAD_TASK
_WAITS_FOR_WORKERS = (
    frames.POOL_WAIT | frames.POOL_START | frames.POOL_FEEDER | frames.THREAD_JOIN | frames.TRANSFER
)


def find(path: CriticalPath) -> Iterator[Finding]:
    for group in path.groups:
        parent = parent_of(group.processes[0])
        if not group.are_processes and len(group.processes) == 1:
            parent = group.processes[0]
        # A training loop's workers are meant to wait for it.
        if parent and not (parent.is_helper or parent.step_ns) and _matters(path, group) and _is_pool(group):
            yield from _Pool(path, parent, group).judge()


def has_idle_workers(path: CriticalPath) -> bool:
    """Whether any pool is short of work for half as long as a finding takes."""
    for group in path.groups:
        if _matters(path, group) and _is_pool(group):
            states = (state for moment in path.moments for state in moment.states.get(group, ()))
            busy_ns = path.moment_ns * sum(state.activity is not Activity.IDLE for state in states)
            if busy_ns < (1 - _LEAST_UNEVEN_SHARE / 2) * group.size * (group.life[1] - group.life[0]):
                return True
    return False


def _matters(path: CriticalPath, group: Group) -> bool:
    life_ns = group.life[1] - group.life[0]
    return chains.is_costly(path, life_ns, _LEAST_JOB_SHARE) and life_ns >= _LEAST_NS


def _is_pool(group: Group) -> bool:
    """Whatever library made them: workers that are alike, and that run tasks."""
    if group.size < 2 or any(
        process.source not in (model.SAMPLES, model.CALLS)
        or process.rank is not None
        or (process.is_helper or process.is_loader or process.step_ns)
        for process in group.processes
    ):
        return False
    profiles = (member.thread.profile() for member in group.members)
    return any(stack.own or stack.marks & _TASKS for profile in profiles for stack in profile.times)


def _seen_alive(worker: Member) -> Iterable[Interval]:
    """A coarse sample is of one moment. A worker that was not alive at it has no state, and was not idle."""
    life, blurred = (worker.start_ns, worker.end_ns), worker.process.blurred
    if worker.process.count > 1 or worker.thread.count > 1:
        return intervals.union(worker.thread.segments)
    if blurred:
        return intervals.union(worker.thread.segments, intervals.without([life], [blurred[:2]]))
    return [life]


def _is_working(stack: Stack, wait: str) -> bool:
    # A task that waits for something still keeps its worker from the next.
    if stack.marks & frames.SEMAPHORE or (stack.own and stack.marks & _TASKS):
        return True
    return not stack.marks & frames.TRANSFER and activity_of(stack, wait) is not Activity.IDLE


def _within(levels: Iterable[Row], windows: Iterable[Interval]) -> Iterator[Row]:
    return ((start, end, row[2]) for start, end, row in intervals.pieces(levels, windows))


class _Pool:
    def __init__(self, path: CriticalPath, parent: Process, group: Group) -> None:
        self._path, self._job, self._parent, self._group = path, path.job, parent, group
        self._workers, self._size = group.members, group.size
        self._start_ns, self._whole_ns = group.life[0], group.life[1] - group.life[0]
        self._is_working = cache(lambda number, wait: _is_working(path.job.stacks.all[number], wait))
        self._busy = {worker: Rows(parent.store, self._working(worker)) for worker in self._workers}
        self._most_blurred = max(
            group.processes, key=lambda it: it.blurred.end_ns if it.blurred else -(2**80)
        )
        self._awaited = Rows(parent.store, path.intervals_of(path.through(group)))

    def _working(self, worker: Member) -> Iterator[Interval]:
        is_working, thread = self._is_working, worker.thread
        if thread.states:
            return intervals.union(row for row in thread.states if is_working(row[2], row[model.WAIT]))
        return intervals.union(row for row in thread.segments if is_working(row[2], "other"))

    @cached_property
    def _starts(self) -> dict[Member, Interval]:
        began = startup.starts(self._job, self._group.processes) if self._group.are_processes else {}
        return {it: began.get(it.process, (it.start_ns, it.start_ns)) for it in self._workers}

    def _tasks(self, worker: Member) -> Iterator[Interval]:
        """A worker that is still starting is not idle, but it has no task that the others could wait for."""
        return intervals.without(self._busy[worker], [self._starts[worker]])

    def _edges(self, index: int) -> Iterator[tuple[int, int, int]]:
        """When a worker becomes busy (+1) or idle (-1). Starting counts as busy, even before any sample."""
        worker = self._workers[index]
        for start, end in intervals.union([self._starts[worker]], self._busy[worker]):
            if start < end:
                yield start, 1, index
                yield end, -1, index

    def judge(self) -> Iterator[Finding]:
        if self._serves_requests():
            return
        store = self._parent.store

        def edges() -> Iterator[tuple[int, int, int]]:
            return heapq.merge(*map(self._edges, range(len(self._workers))))

        working = Rows(store, (level for level in intervals.levels(edges()) if level[2]))
        unsure = intervals.union(*map(self._may_have_worked, self._workers))
        tails = Rows(store, filter(self._is_plain, intervals.without(self._tails(edges()), unsure)))
        tasked = Rows(store, _within(working, intervals.union(*map(self._tasks, self._workers))))
        few = Rows(store, _within(tasked, tails))
        waiting = intervals.pieces(few, self._awaited)
        idle_ns = round(sum((end - start) * (1 - row[2] / self._size) for start, end, row in waiting))
        if finding := self._serial(working) or self._uneven(few, idle_ns) or self._one_by_one(tasked):
            yield finding

    def _serves_requests(self) -> bool:
        """A server's workers are meant to have room to spare."""
        idle = [
            state
            for moment in self._path.moments
            for state in moment.states.get(self._group, ())
            if state.activity is Activity.IDLE and not state.stack.marks & frames.TRANSFER
        ]
        return sum(state.wait == "socket" for state in idle) * self._path.moment_ns > self._whole_ns / 10

    def _tails(self, edges: Iterator[tuple[int, int, int]]) -> Iterator[Interval]:
        """The stretches in which at most half of the workers are busy, and the same ones throughout.

        If most of them begin and finish tasks in a stretch, tasks are only arriving slowly: no tail.
        """
        since_ns = time = self._start_ns
        begun = dict[int, int]()  # when each of the busy ones began, the earliest first
        done = Counter[int]()  # for how long each ran tasks that lie wholly in the stretch
        longest_ns = 0  # the most of the stretch that any one task has taken
        for time, change, index in edges:
            was_few = len(begun) <= self._size / 2
            longest_ns = max(longest_ns, time - max(next(iter(begun.values()), time), since_ns))
            if change > 0:
                begun[index] = time
            elif (begun_ns := begun.pop(index)) >= since_ns:
                done[index] += time - begun_ns
            if len(begun) > self._size / 2:
                if was_few and not self._share_the_work(done, longest_ns):
                    yield since_ns, time
            elif not was_few:
                since_ns, done, longest_ns = time, Counter(), 0
        if not self._share_the_work(done, longest_ns):
            yield since_ns, time

    def _may_have_worked(self, worker: Member) -> Iterator[Interval]:
        """When coarse samples found it idle and it woke between them; and the gaps between folded workers."""
        gaps = intervals.without([(worker.start_ns, worker.end_ns)], _seen_alive(worker))
        if not (blurred := worker.process.blurred):
            return gaps
        coarse = takewhile(lambda row: row[0] < blurred.end_ns, worker.thread.states)
        woke = ((row[0], row[model.WOKE]) for row in coarse if row[0] < row[model.WOKE])
        return intervals.union(gaps, intervals.without(woke, self._busy[worker]))

    def _is_plain(self, tail: Interval) -> bool:
        """A few coarse samples do not show who was busy throughout."""
        return tail[1] - tail[0] >= thinned.shortest_ns(self._most_blurred, tail[0])

    def _share_the_work(self, done: Counter[int], longest_ns: int) -> bool:
        """Whether more than half of the workers do. One that did next to nothing does not count."""
        least_ns = _LEAST_PART * max([longest_ns, *done.values()])
        return sum(ns >= least_ns for ns in done.values()) > self._size / 2

    def _one_by_one(self, working: Rows) -> Finding | None:
        alone_ns = intervals.length(row for row in working if row[2] == 1)
        cost_ns = alone_ns * (self._size - 1) // self._size
        waits = self._parent.profile(intervals.union(working)).marked(frames.POOL_WAIT)
        cause = cause_in(waits)
        if (
            not cause
            or min(alone_ns, cause.time.wall_ns) < 0.8 * self._whole_ns
            or not self._is_costly(cost_ns)
        ):
            return None
        return Finding(
            "pool-idle",
            f"Only one of {self._group} works at a time, while {cause.function} waits",
            cost_ns,
            [f"they took turns for {duration(alone_ns)} of {duration(self._whole_ns)}"],
            "Send many tasks before waiting for any: map(), or submit() them all before the first result().",
            [self._parent],
            cause.function,
        )

    def _is_costly(self, cost_ns: int, least_share: float = _LEAST_SHARE) -> bool:
        """New interpreters can import for longer than their tasks take, which must not hide a loss."""
        importing = (charge for charge in self._path.through(self._group) if charge.end.stack.importing)
        least_ns = max(_LEAST_NS, least_share * (self._whole_ns - total_ns(importing)))
        return cost_ns >= least_ns and chains.is_costly(self._path, cost_ns, _LEAST_JOB_SHARE)

    def _serial(self, working: Rows) -> Finding | None:
        def none_busy() -> Iterator[Interval]:
            alive = intervals.union(*map(_seen_alive, self._workers))
            return intervals.without(alive, intervals.union(working))

        # If the pool's input is a generator, it runs on the thread that feeds the pool.
        feeders = (thread for thread in self._parent.threads[1:] if thread.marks & frames.POOL_FEEDER)
        lazy = combined(thread.profile(none_busy()) for thread in feeders)
        profiles = (
            self._parent.profile(none_busy()).unmarked(_WAITS_FOR_WORKERS),
            lazy.marked(frames.POOL_FEEDER).where(lambda stack: stack.own),
        )
        profile = max(profiles, key=lambda found: found.total().wall_ns)
        profile = profile.where(lambda stack: stack.function.short_name not in _AWAITS_REQUESTS)
        total, cause = profile.total(), cause_in(profile)
        if not cause or not self._is_costly(total.wall_ns):
            return None
        # A parent that waits may be a service with few requests, and threads may only help in the background.
        # Either has lost nothing, unless it goes on to give every worker a task, and to wait for them.
        if mostly_waits(total) or not self._group.are_processes:
            full = intervals.union(row for row in working if row[2] > self._size / 2)
            if intervals.length(intervals.common(full, self._awaited)) < intervals.length(working) / 2:
                return None
            if len(working) < 2 or not cause.function.is_own_code() or self._keeps_a_pace(cause):
                return None
        parent = self._job.name_of(self._parent)
        return Finding(
            "pool-idle",
            f"All {self._group} are idle {percent(total.wall_ns / self._whole_ns)} "
            f"of the time, while {parent} spends {cause}",
            total.wall_ns,
            [f"none had a task for {duration(total.wall_ns)} of {duration(self._whole_ns)}", cause.detail],
            f"Move {cause.function.name} into the workers, or overlap it with them by imap() or submit().",
            [self._parent],
            cause.function,
        )

    def _keeps_a_pace(self, cause: Cause) -> bool:
        """The very loop that hands out the tasks sleeps between its rounds."""
        senders = self._parent.profile().marked(frames.POOL_WAIT).by_owner()
        return cause.function in senders and cause.time.waited_ns("sleep") > cause.time.wall_ns / 2

    def _uneven(self, few: Rows, cost_ns: int) -> Finding | None:
        def long_tasks(worker: Member) -> Iterator[Interval]:
            long = (
                (start, end)
                for start, end in self._tasks(worker)
                if end - start >= max(_LONG_TASK_NS, thinned.shortest_ns(worker.process, start))
            )
            return intervals.common(long, intervals.union(few.since(worker.start_ns)))

        if not self._is_costly(cost_ns, _LEAST_UNEVEN_SHARE):
            return None
        alone = {worker: intervals.length(long_tasks(worker)) for worker in self._workers}
        profile = combined(worker.thread.profile(long_tasks(worker)) for worker in self._workers)
        cause = cause_in(profile.unmarked(frames.SPAWN))
        if sum(alone.values()) < cost_ns or not cause:
            return None
        busy = {worker: intervals.length(self._busy[worker]) for worker in self._workers}
        most, least = max(busy, key=busy.__getitem__), min(busy, key=busy.__getitem__)
        task = task_of(profile)
        under = f", under {task}" if task and task != cause.function else ""
        last = sorted((worker for worker in alone if alone[worker]), key=lambda worker: -alone[worker])
        return Finding(
            "pool-uneven",
            f"Work is uneven, so {percent(cost_ns / self._whole_ns)} of the time of "
            f"{self._group} is lost; the last ones spend {cause}{under}",
            cost_ns,
            [
                f"half or more were idle, while others worked, for {duration(intervals.length(few))} "
                f"of {duration(self._whole_ns)}",
                f"{most} worked for {duration(busy[most])}, {least} for {duration(busy[least])}",
                cause.detail,
            ],
            "Split the long tasks, or send them first; use a smaller chunksize, or imap_unordered().",
            list(dict.fromkeys(worker.process for worker in last)),
            cause.function,
        )
