"""One side of a comparison: what its length means, and which stretches of it are compared."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import dropwhile
from operator import itemgetter
from statistics import median

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import intervals, model, thinned
from forksafe_prof._report.intervals import Interval
from forksafe_prof._report.model import Job, Process

# What times are given for: a step, the whole run, a second of a timed capture, or all that is in no step.
STEP, RUN, SECOND, OUTSIDE = "step", "run", "second", "outside"

_WARM_UP = 2  # times the median step
_ALWAYS = [(-(2**80), 2**80)]


@dataclass
class Windows:
    """The stretches that count for one process. Its role's time is divided by the sum of their `units`."""

    stretches: list[Interval]  # sorted, and not overlapping
    units: float
    owner: object = None  # whose units they are; several processes can share them
    repeats: bool = False  # the stretches are alike, so the spread among them shows the noise

    @property
    def is_all(self) -> bool:
        return self.stretches == _ALWAYS

    def clip(self, start_ns: int, end_ns: int) -> Iterator[tuple[int, int]]:
        """The index of each stretch that this touches, and for how long."""
        index = bisect_right(self.stretches, start_ns, key=itemgetter(1))
        while index < len(self.stretches) and (stretch := self.stretches[index])[0] < end_ns:
            yield index, min(end_ns, stretch[1]) - max(start_ns, stretch[0])
            index += 1


@dataclass(eq=False)
class Run:
    job: Job  # of a thinned trace, this may be only the recent stretch
    steps: dict[Process, list[Interval]] = field(init=False)  # whole ones, after any warm-up

    def __post_init__(self) -> None:
        self.steps = {p: _warm_steps(p) for p in self.processes if p.step_ns}

    @cached_property
    def processes(self) -> list[Process]:
        return [process for process in self.job.processes if process.is_python and process.life_ns]

    @cached_property
    def roots(self) -> set[Process]:
        return {it for it in self.processes if not any(p.life_ns and p.is_python for p in _above(it))}

    @cached_property
    def step_lengths_ns(self) -> list[int]:
        return [end - start for steps in self.steps.values() for start, end in steps]

    @property
    def step_count(self) -> int:
        """Of the process that has most, with its warm-up."""
        counts = (
            len(p.rows(model.STEPS)) + sum(it.events for it in thinned.lost_steps(p)) for p in self.processes
        )
        return max(counts, default=0)

    @property
    def warm_up_count(self) -> int:
        return max((len(p.rows(model.STEPS)) - len(steps) for p, steps in self.steps.items()), default=0)

    @cached_property
    def is_whole(self) -> bool:
        """Whether the program decided the trace's length, and not a timer, a count of steps or the user."""
        return not self.job.whole and all(_is_whole(process) for process in self.roots)

    @cached_property
    def others_share(self) -> float | None:
        """Of its cores' time, the part that went to other work. None if the trace does not say."""
        shares = [
            min(1000 * other_us / process.life_ns / cores, 1)
            for process in self.roots
            if (other_us := _number(process, "other_cpu_us")) is not None
            and (cores := _number(process, "cores"))
        ]
        return max(shares, default=None)

    def has_loop(self, processes: list[Process]) -> bool:
        """Whether one of them sets the job's pace: it steps, or is a rank, or else the others work for it."""
        if self.steps:
            return any(process in self.steps for process in processes)
        return any(p.family == "rank *" or (p in self.roots and not p.is_helper) for p in processes)

    def length_ns(self, per: str) -> float:
        return sum(self.step_lengths_ns) / len(self.step_lengths_ns) if per == STEP else self.job.duration_ns

    def windows(self, process: Process, per: str) -> Windows:
        if per in (RUN, SECOND):
            return Windows(_ALWAYS, 1 if per == RUN else max(self.job.duration_ns, 1) / 1e9)
        pacer = self._pacer(process)
        if per == OUTSIDE:
            stepping = intervals.union(self.steps[pacer])
            return Windows([] if process.is_loader else list(intervals.without(_ALWAYS, stepping)), 1)
        if process.is_loader and (steps := self._steps_loaded.get(pacer)):
            # A loader works ahead of the steps, so its time during them depends on how many were traced.
            return Windows(_whole_batches(process), steps, pacer, repeats=True)
        return Windows(self.steps[pacer], len(self.steps[pacer]), pacer, repeats=True)

    def _pacer(self, process: Process) -> Process:
        """The process whose steps it works for."""
        return next((p for p in (process, *_above(process)) if p in self.steps), next(iter(self.steps)))

    @cached_property
    def _steps_loaded(self) -> dict[Process, float]:
        """For a process that steps: how many steps the batches that its loaders made are enough for."""
        made: Counter[Process] = Counter()
        for process in self.processes:
            if process.is_loader:
                made[self._pacer(process)] += len(_whole_batches(process))
        found = {}
        for pacer, count in made.items():
            # With operators, torch's own range repeats each wait.
            ends = ((end - 1, end) for _, end in intervals.union(pacer.rows(model.BATCH_WAITS)))
            if taken := intervals.length(intervals.common(ends, self.steps[pacer])):
                found[pacer] = count * len(self.steps[pacer]) / taken
        return found


def _above(process: Process) -> Iterator[Process]:
    while process.parent:
        process = process.parent
        yield process


def _number(process: Process, key: str) -> float | None:
    value = process.facts.get(key)
    return value if isinstance(value, int | float) and 0 <= value < 1e15 else None


def _warm_steps(process: Process) -> list[Interval]:
    """Slow first steps would weigh more in the run that has fewer steps."""
    steps = [(row[0], row[1]) for row in process.rows(model.STEPS) if row[1] > row[0]]
    if process.start_ns > process.recorded[0]:
        return steps
    longest_ns = _WARM_UP * median(end - start for start, end in steps)
    return list(dropwhile(lambda step: step[1] - step[0] > longest_ns, steps))


def _whole_batches(process: Process) -> list[Interval]:
    first_ns, last_ns = process.start_ns + MS_NS // 10, process.end_ns - MS_NS // 10
    return [(row[0], row[1]) for row in process.rows(model.BATCHES) if first_ns < row[0] and row[1] < last_ns]


def _is_whole(root: Process) -> bool:
    facts = root.facts
    if isinstance(collectors := facts.get("collectors"), dict) and "flight" in collectors:
        return False
    # Times count from the window's start, so only a timer ends a recording on a whole millisecond.
    if (end_us := _number(root, "end_us")) and end_us % 1000 == 0:
        return False
    if "returned" not in facts or facts.get("new"):
        return True
    # It ran before the window. Only a command reads its CPU time, so with none this is its own trace() block.
    return bool(facts["returned"]) and not root.rows(model.CPU)
