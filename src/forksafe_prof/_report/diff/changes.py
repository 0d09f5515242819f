"""The functions, waits, phases, operators and kernels of one role whose time changed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from forksafe_prof._report import model, operators, thinned
from forksafe_prof._report.diff import noise, work
from forksafe_prof._report.diff.amounts import Amount, Tally, per_unit
from forksafe_prof._report.diff.matching import RolePair
from forksafe_prof._report.diff.noise import Noise, Pair, paired
from forksafe_prof._report.diff.runs import SECOND, STEP, Run
from forksafe_prof._report.diff.work import Meter, Part
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Job, Process
from forksafe_prof._report.phases import of_steps, over_time
from forksafe_prof._report.rows import Rows
from forksafe_prof._report.stacks import Stack
from forksafe_prof._report.thinned import Need

FUNCTION, OPERATOR, KERNEL, PHASE, WAIT = "function", "operator", "kernel", "phase", "wait"

_LEAST_SHARE = 0.015  # of the run or step, or of the role's work if that is more
_LEAST_PERIODS = 4  # of the sampler
_EXPLAINS = 0.7  # of a function's change
_LEAST_IDLE = 0.1
_MODULE = "nn.Module: "
_Rows = Callable[[Job, Process], Iterable[tuple[int, int, Function]]]


@dataclass(eq=False)
class Change:
    kind: str
    role: RolePair
    function: Function
    pair: Pair
    inside: Function | None = None  # what it calls in a library, if the change is there
    moved: "Change | None" = (
        None  # the same function in another role, which gained what this lost, or the reverse
    )

    def as_data(self) -> dict[str, Any]:
        before_ns, after_ns = self.pair.before.ns, self.pair.after.ns
        return {
            "kind": self.kind,
            "role": self.role.name,
            **self.function._asdict(),
            "before_s": before_ns / 1e9,
            "after_s": after_ns / 1e9,
            "inside": self.inside._asdict() if self.inside else None,
            "moved": self.moved.role.name if self.moved else None,
        }


class Side(NamedTuple):
    run: Run
    meter: Meter


@dataclass
class _Measured:
    """One role in one run. Times are for a step, a run or a second."""

    side: Side
    processes: list[Process]
    per: str
    amounts: dict[Part, Amount] = field(init=False)
    by_stack: defaultdict[Stack, float] = field(default_factory=lambda: defaultdict(float))
    units: float = field(init=False)

    def __post_init__(self) -> None:
        self._windows = {process: self.side.run.windows(process, self.per) for process in self.processes}
        self.units = sum({windows.owner: windows.units for windows in self._windows.values()}.values())
        parts = []
        for process, windows in self._windows.items():
            amounts, by_stack = self.side.meter.measure(process, windows)
            parts.append((windows, amounts))
            for stack, ns in by_stack.items():
                self.by_stack[stack] += ns / self.units
        self.amounts = per_unit(parts)

    def sum_ns(self, *kinds: str) -> float:
        return sum(amount.ns for part, amount in self.amounts.items() if part.kind in kinds)

    @property
    def is_saturated(self) -> bool:
        """Whether it never ran out of work."""
        return self.sum_ns(work.WAIT) < _LEAST_IDLE * self.sum_ns(work.WORK, work.QUEUEING)

    def include_queueing(self) -> None:
        """Shares it out among the functions."""
        scale = self.sum_ns(work.WORK, work.QUEUEING) / max(self.sum_ns(work.WORK), 1)
        for amount in self.amounts.values():
            amount.ns, amount.cpu_ns = amount.ns * scale, amount.cpu_ns * scale
            amount.variance *= scale**2
        for stack in self.by_stack:
            self.by_stack[stack] *= scale

    def tally(self, rows: _Rows) -> dict[Function, Amount]:
        return per_unit(
            (windows, Tally[Function](windows).add_rows(rows(self.side.run.job, process)).amounts())
            for process, windows in self._windows.items()
        )

    def callees_ns(self, owner: Function) -> dict[Function, float]:
        """The total time of each library function below it."""
        found: defaultdict[Function, float] = defaultdict(float)
        same = self.side.meter.function
        for stack, ns in self.by_stack.items():
            if same(work.owner_of(stack)) == owner:
                inner_first = map(same, reversed(stack.functions()))
                for function in dict.fromkeys(takewhile(lambda it: it != owner, inner_first)):
                    found[function] += ns
        return found


class RoleChanges:
    def __init__(self, role: RolePair, before: Side, after: Side, per: str) -> None:
        self.role, self._per = role, per
        self.before, self.after = _Measured(before, role.before, per), _Measured(after, role.after, per)
        if per == SECOND and self.before.is_saturated and self.after.is_saturated:
            # Otherwise its work in a second would only tell how much of a core it was given.
            self.before.include_queueing()
            self.after.include_queueing()
        self._pairs = paired(self.before.amounts, self.after.amounts)
        processes = [process for process in role.before + role.after if process.threads]
        sources = {process.source for process in processes}
        self._kind = OPERATOR if sources == {model.OPERATORS} else FUNCTION
        self.has_like_stacks = self._kind == OPERATOR or model.OPERATORS not in sources
        self.has_like_stacks &= not self._lacks(Need.STACKS)
        self.unsure: list[Change] = []  # a longer trace could tell
        self.alike_share: float | None = None  # by which all its functions changed, if none stands out

        length_ns = 1e9 if per == SECOND else min(side.run.length_ns(per) for side in (before, after))
        work_ns = min(self.before.sum_ns(work.WORK), self.after.sum_ns(work.WORK))
        least_ns = _LEAST_SHARE * max(length_ns, work_ns)
        self._wall_noise = Noise(noise.WALL_CLOCK, noise.WALL_CLOCK, _LEAST_SHARE * length_ns)
        if model.SAMPLES in sources:
            periods_ns = (m.side.meter.period_ns / m.units for m in (self.before, self.after) if m.units)
            least_ns = max(least_ns, _LEAST_PERIODS * max(periods_ns, default=0))
        self._busy = busy = max(before.run.others_share or 0, after.run.others_share or 0)
        machine, luck = noise.MACHINE + busy * noise.BUSY_MACHINE, noise.LUCK + busy * noise.BUSY_LUCK
        if not all(process.has_cpu_clock for process in processes):
            machine = luck = noise.WALL_CLOCK + busy / 2
        self._noise = Noise(machine, luck, least_ns)

    def work(self) -> list[Change]:
        found = list(self._functions()) if self.has_like_stacks else []
        if self._kind == FUNCTION and not self._lacks(Need.OPERATORS):
            found += self._operators()
        if self._lacks(Need.GPU):
            return found
        kernels, level = self._tallied(_kernels), Noise(noise.KERNEL, noise.KERNEL, self._wall_noise.least_ns)
        return found + [Change(KERNEL, self.role, f, it) for f, it in kernels.items() if it.stands_out(level)]

    def waits(self) -> list[Change]:
        """Only those of the loop. A worker that waits for a task holds nothing up."""
        is_loop = any(m.side.run.has_loop(m.processes) for m in (self.before, self.after))
        pairs = self._of_kind(work.WAIT) if is_loop and self.has_like_stacks else {}
        return [
            Change(WAIT, self.role, part.function, pair)
            for part, pair in pairs.items()
            if pair.matters(self._wall_noise)
        ]

    def phases(self) -> list[Change]:
        """They add up to the step's change, so none is left out as noise."""
        if self._per != STEP:
            return []
        pairs, split = self._tallied(_named(over_time.parts_of)), self._tallied(_named(of_steps.stretches))
        # The user's spans serve only if they divide the steps of both runs.
        if any(pair.before.ns and pair.after.ns for name, pair in split.items() if name not in pairs):
            pairs = split
        least_ns = self._wall_noise.least_ns
        return [Change(PHASE, self.role, f, it) for f, it in pairs.items() if abs(it.change_ns) > least_ns]

    def _lacks(self, needs: Need) -> bool:
        return thinned.lacks(self.role.before + self.role.after, needs)

    def _of_kind(self, kind: str) -> dict[Part, Pair]:
        return {part: pair for part, pair in self._pairs.items() if part.kind == kind}

    def _tallied(self, rows: _Rows) -> dict[Function, Pair]:
        """Empty if only one run recorded any, since they were then neither added nor removed."""
        before, after = self.before.tally(rows), self.after.tally(rows)
        return paired(before, after) if before and after else {}

    def _operators(self) -> list[Change]:
        """Their times include queueing for a core, which the samples beside them have measured."""
        pairs = self._tallied(operators.self_stretches)
        queued = (m.sum_ns(work.QUEUEING) / max(m.sum_ns(work.WORK), 1) for m in (self.before, self.after))
        stretch = noise.WALL_CLOCK + max(queued) / 2
        named, _ = noise.changed(pairs, Noise(stretch, stretch, self._wall_noise.least_ns))
        return [Change(OPERATOR, self.role, function, pairs[function]) for function in named]

    def _functions(self) -> Iterator[Change]:
        pairs = self._of_kind(work.WORK)
        level = self._noise._replace(machine=noise.THROUGHPUT) if self._per == SECOND else self._noise
        named, unsure = noise.changed(pairs, level)
        named += self._changed_alike(pairs, named)
        self.unsure = [Change(self._kind, self.role, it.function, pairs[it]) for it in unsure if not named]
        for part in named:
            yield Change(self._kind, self.role, part.function, pairs[part], self._inside(part, pairs[part]))
        # Under a framework, one function of the user's holds nearly all the time, and hides a small change.
        owners, strict = {part.function for part in named}, self._noise._replace(luck=3 * self._noise.luck)
        for part, pair in self._of_kind(work.INNERMOST).items():
            if part.inner and part.function not in owners and pair.stands_out(strict):
                # Time that only moved from one library function to another is no change.
                share = pairs[Part(work.WORK, part.function)].change_ns / pair.change_ns
                if share > _EXPLAINS:
                    yield Change(self._kind, self.role, part.inner, pair)
        for part, pair in self._of_kind(work.START_UP).items():
            if pair.stands_out(Noise(0, noise.START_UP, 3 * self._noise.least_ns)):
                yield Change(self._kind, self.role, part.function, pair)

    def _changed_alike(self, pairs: dict[Part, Pair], named: list[Part]) -> list[Part]:
        """The other functions, if together they changed by more than a machine's speed does."""
        rest = {part: pair for part, pair in pairs.items() if part not in named}
        if (
            named
            and self._per == SECOND
            and sum(it.before.ns > self._noise.least_ns for it in rest.values()) > 1
        ):
            return []  # they only lost what another gained. With just one left, either could be the cause.
        together = Pair(Amount(), Amount())
        for pair in rest.values():
            together.before.add(pair.before)
            together.after.add(pair.after)
        if self._per != STEP:  # their sampling errors cancel; a slow step's do not
            together.before.variance = 0
            together.after.variance = sum(pairs[part].sampling_variance for part in named)
        # In a timed capture, a busy machine leaves less time for every function.
        machine = noise.WALL_CLOCK + self._busy / 2 if self._per == SECOND else 2 * self._noise.machine
        if not together.stands_out(self._noise._replace(machine=machine)):
            return []
        level = self._noise._replace(machine=0)
        alike = [
            p for p, it in rest.items() if it.change_ns * together.change_ns > 0 and it.stands_out(level)
        ]
        if len(alike) > 1 and not named and together.before.ns:
            self.alike_share = together.change_ns / together.before.ns
        return alike

    def _inside(self, part: Part, pair: Pair) -> Function | None:
        """Of the callees that explain the change, the narrowest module, or else the narrowest function."""
        if not pair.before.ns or not pair.after.ns:
            return None
        before, after = self.before.callees_ns(part.function), self.after.callees_ns(part.function)
        explain = [f for f in after | before if (after[f] - before[f]) / pair.change_ns >= _EXPLAINS]
        return min(
            explain, key=lambda f: (not f.name.startswith(_MODULE), before[f] + after[f]), default=None
        )


def _named(parts: Callable[[Job, Process], Rows]) -> _Rows:
    """Only a process that steps has phases."""
    return lambda job, p: (
        (start, end, Function(name)) for start, end, name in (parts(job, p) if p.step_ns else ())
    )


def _kernels(job: Job, process: Process) -> Iterator[tuple[int, int, Function]]:
    devices = (device for device in job.devices if device.owner is process)
    return ((row[0], row[1], job.stacks.functions[row[2]]) for device in devices for row in device.work)
