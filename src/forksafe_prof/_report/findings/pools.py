"""Workers that have nothing to do: because the parent is busy, the tasks are uneven, or they are tiny."""

import heapq
from collections.abc import Iterable, Iterator

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import frames, intervals, model
from forksafe_prof._report.findings import startup
from forksafe_prof._report.findings.finding import (
    Finding,
    cause_in,
    counted,
    duration,
    mostly_waits,
    percent,
)
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.rows import Row, Rows
from forksafe_prof._report.stacks import combined

_LEAST_SHARE = 0.35
_LEAST_NS = 200 * MS_NS
_LONG_TASK_NS = 50 * MS_NS
_AWAITS_REQUESTS = ("accept", "select", "poll")
_TRANSFER = frames.RECEIVE | frames.SEND
_WAITS_FOR_WORKERS = frames.POOL_WAIT | frames.POOL_START | frames.POOL_FEEDER | _TRANSFER


def find(job: Job) -> Iterator[Finding]:
    for parent in job.processes:
        children = [p for child in parent.children for p in _workers_in(child)]
        if parent.is_helper or parent.step_ns:  # a training loop's workers are meant to wait for it
            continue
        for family in model.by_work(children):
            if len(family) > 1:
                yield from _Pool(job, parent, family).judge()


def _workers_in(child: Process) -> list[Process]:
    found = child.children if child.role.endswith("fork server") else [child]
    return [
        process
        for process in found
        if process.source in (model.SAMPLES, model.CALLS)
        and process.rank is None
        and not (process.is_helper or process.is_loader or process.step_ns)
    ]


class _Pool:
    def __init__(self, job: Job, parent: Process, workers: list[Process]) -> None:
        self._job, self._parent, self._workers = job, parent, workers
        self._name = model.name_of_family(workers)
        self._profile = combined(worker.profile() for worker in workers)
        self._is_pool = bool(self._profile.marked(frames.POOL_WORKER).times)
        self._start_ns = min(worker.start_ns for worker in workers)
        self._whole_ns = max(worker.end_ns for worker in workers) - self._start_ns
        lives = (edge for worker in workers for edge in ((worker.start_ns, 1), (worker.end_ns, -1)))
        self._size = max((count for _, _, count in _levels(sorted(lives))), default=0)

    def _busy(self, worker: Process) -> Rows:
        stacks = self._job.stacks.all
        working = (row for row in worker.threads[0].segments if not stacks[row[2]].marks & _TRANSFER)
        return worker.remember("busy", lambda: intervals.union(working))

    def _edges(self, index: int, ready_ns: int) -> Iterator[tuple[int, int, int]]:
        """When a worker becomes busy (+1) or idle (-1). Starting counts as busy, even before any sample."""
        worker = self._workers[index]
        for start, end in intervals.union([(worker.start_ns, ready_ns)], self._busy(worker)):
            if start < end:
                yield start, 1, index
                yield end, -1, index

    def judge(self) -> Iterator[Finding]:
        if self._size < 2 or self._whole_ns < _LEAST_NS:
            return
        store, began = self._parent.store, startup.starts(self._workers)

        def edges() -> Iterator[tuple[int, int, int]]:
            return heapq.merge(*(self._edges(index, began[w][1]) for index, w in enumerate(self._workers)))

        working = Rows(store, (level for level in _levels(edges()) if level[2]))
        tails = Rows(store, self._tails(edges()))
        few = Rows(store, ((start, end, row[2]) for start, end, row in intervals.pieces(working, tails)))
        waiting = intervals.pieces(few, self._parent.marked(_WAITS_FOR_WORKERS))
        idle_ns = round(sum((end - start) * (1 - row[2] / self._size) for start, end, row in waiting))
        finding = self._tiny_tasks() or self._serial(working) or self._uneven(few, idle_ns)
        if finding := finding or self._one_by_one(working):
            yield finding

    def _tails(self, edges: Iterator[tuple[int, int, int]]) -> Iterator[Interval]:
        """The stretches in which at most half of the workers are busy, and the same ones throughout.

        If more than half begin and finish a task in a stretch, tasks are only arriving slowly: no tail.
        """
        count, since_ns, time = 0, self._start_ns, self._start_ns
        begun, done = set[int](), set[int]()
        for time, change, index in edges:
            was_few, count = count <= self._size / 2, count + change
            if change > 0:
                begun.add(index)
            elif index in begun:
                done.add(index)
            if count > self._size / 2:
                if was_few and len(done) <= self._size / 2:
                    yield since_ns, time
            elif not was_few:
                since_ns, begun, done = time, set(), set()
        if len(done) <= self._size / 2:
            yield since_ns, time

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
            f"Only one of {self._size} workers ({self._name}) works at a time, while {cause.function} waits",
            cost_ns,
            [f"they took turns for {duration(alone_ns)} of {duration(self._whole_ns)}"],
            "Send many tasks before waiting for any: map(), or submit() them all before the first result().",
            [self._parent],
            cause.function,
        )

    def _is_costly(self, cost_ns: int) -> bool:
        return cost_ns >= max(_LEAST_NS, _LEAST_SHARE * self._whole_ns, 0.1 * self._job.duration_ns)

    def _tiny_tasks(self) -> Finding | None:
        """Compares CPU times, since a busy machine inflates wall times."""
        feeding = combined(thread.profile() for thread in self._parent.threads[1:])
        feeding_ns = feeding.marked(frames.POOL_FEEDER | frames.SEND).total().cpu_ns
        passing_ns = self._profile.marked(_TRANSFER).total().cpu_ns
        work = self._profile.unmarked(_TRANSFER | frames.SPAWN).total()
        idle = 1 - work.wall_ns / (self._size * self._whole_ns)
        overhead_ns = feeding_ns + passing_ns
        if not (
            self._is_pool and self._parent.has_cpu_clock and self._is_costly(round(idle * self._whole_ns))
        ):
            return None
        if overhead_ns < max(_LEAST_NS, work.cpu_ns, work.wall_ns / 4):
            return None
        return Finding(
            "pool-overhead",
            f"Workers ({self._name}) run tasks only {percent(1 - idle)} of the time; "
            "passing tasks and results costs more than doing them",
            round(idle * self._whole_ns),
            [
                f"tasks used {duration(work.cpu_ns)} of CPU",
                f"passing them used {duration(feeding_ns)} in {self._job.name_of(self._parent)} "
                f"and {duration(passing_ns)} in the workers",
            ],
            "Give map() a larger chunksize, and send less: a file name or shared memory, not the contents.",
            self._workers,
        )

    def _serial(self, working: Rows) -> Finding | None:
        def none_busy() -> Iterator[Interval]:
            alive = intervals.union(sorted((worker.start_ns, worker.end_ns) for worker in self._workers))
            return intervals.without(alive, intervals.union(working))

        # If the pool's input is a generator, it runs on the thread that feeds the pool.
        lazy = combined(thread.profile(none_busy()) for thread in self._parent.threads[1:])
        profiles = (
            self._parent.profile(none_busy()).unmarked(_WAITS_FOR_WORKERS),
            lazy.marked(frames.POOL_FEEDER).where(lambda stack: stack.own),
        )
        profile = max(profiles, key=lambda found: found.total().wall_ns)
        profile = profile.where(lambda stack: stack.function.short_name not in _AWAITS_REQUESTS)
        total, cause = profile.total(), cause_in(profile)
        if not cause or not self._is_costly(total.wall_ns):
            return None
        if mostly_waits(total) and not (len(working) > 1 and cause.function.is_own_code()):
            return None  # a service with no requests
        parent = self._job.name_of(self._parent)
        return Finding(
            "pool-idle",
            f"All {self._size} workers ({self._name}) are idle {percent(total.wall_ns / self._whole_ns)} "
            f"of the time, while {parent} spends {cause}",
            total.wall_ns,
            [f"none had a task for {duration(total.wall_ns)} of {duration(self._whole_ns)}", cause.detail],
            f"Move {cause.function.name} into the workers, or overlap it with them by imap() or submit().",
            [self._parent],
            cause.function,
        )

    def _uneven(self, few: Rows, cost_ns: int) -> Finding | None:
        def long_tasks(worker: Process) -> Iterator[Interval]:
            long = (task for task in self._busy(worker) if task[1] - task[0] >= _LONG_TASK_NS)
            return intervals.common(long, intervals.union(few.since(worker.start_ns)))

        if not self._is_costly(cost_ns):
            return None
        alone = {worker: intervals.length(long_tasks(worker)) for worker in self._workers}
        profile = combined(worker.profile(long_tasks(worker)) for worker in self._workers)
        cause = cause_in(profile.unmarked(frames.SPAWN))
        if sum(alone.values()) < cost_ns or not cause:
            return None
        busy = {worker: intervals.length(self._busy(worker)) for worker in self._workers}
        most, least = max(busy, key=busy.__getitem__), min(busy, key=busy.__getitem__)
        return Finding(
            "pool-uneven",
            f"Work is uneven, so {percent(cost_ns / self._whole_ns)} of the time of "
            f"{counted(self._size, 'worker')} ({self._name}) is lost; the last ones spend {cause}",
            cost_ns,
            [
                f"half or more were idle, while others worked, for {duration(intervals.length(few))} "
                f"of {duration(self._whole_ns)}",
                f"{most.role} worked for {duration(busy[most])}, {least.role} for {duration(busy[least])}",
                cause.detail,
            ],
            "Split the long tasks, or send them first; use a smaller chunksize, or imap_unordered().",
            sorted((worker for worker in alone if alone[worker]), key=lambda worker: -alone[worker]),
            cause.function,
        )


def _levels(edges: Iterable[Row]) -> Iterator[tuple[int, int, int]]:
    """From times at which a count goes up or down, to stretches and the count in each."""
    count, before = 0, None
    for time, change, *_ in edges:
        if before is not None and time > before:
            yield before, time, count
        count, before = count + change, time
