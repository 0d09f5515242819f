"""The program's own use of torch.profiler: long ranges, and profiles that start and stop at random."""

import json
import random
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile, record_function, schedule

from stress.job import ledger

_MOST_RANGES = 3
_ADDMM_PER_STEP = 2


class _OpenRange(NamedTuple):
    range: record_function
    last_step: int
    began_in_profile: bool


class Ranges:
    """record_function ranges that stay open for up to hundreds of steps, and so for several captures.

    With or without us, torch warns if a profile stops with two of its ranges open inside one that has ended.
    So a profile has one of these at a time, and no other range opens in the step that began it.
    """

    def __init__(self, rng: random.Random) -> None:
        self._random = rng
        self._step = 0
        self._open: list[_OpenRange] = []
        self.is_in_profile = False
        self.allows_another = True

    def tick(self) -> None:
        self._step += 1
        self.allows_another = True
        self._close([found for found in self._open if found.last_step < self._step])
        if self.is_in_profile and any(found.began_in_profile for found in self._open):
            return
        if len(self._open) < _MOST_RANGES and self._random.random() < 0.03:
            length = self._random.randint(1, self._random.choice((10, 60, 300)))
            opened = record_function(f"phase from step {self._step}").__enter__()
            self._open.append(_OpenRange(opened, self._step + length, self.is_in_profile))
            self.allows_another = not self.is_in_profile

    def close_those_of_a_profile(self) -> None:
        """A range that begins in one profile and ends in the next corrupts memory, with or without us."""
        self._close([found for found in self._open if found.began_in_profile])

    def close(self) -> None:
        self._close(self._open[::-1])

    def _close(self, ending: list[_OpenRange]) -> None:
        for found in ending:
            self._open.remove(found)
            found.range.__exit__(None, None, None)


class UserProfiler:
    """Each profile is exported, and must hold the operators of exactly the steps that it was active for."""

    def __init__(self, rng: random.Random, ranges: Ranges, finds_nothing: bool) -> None:
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        self._random = rng
        self._ranges = ranges
        self._operator = "aten::absent" if finds_nothing else "aten::addmm"
        self._ticks = self._profiles()
        self.is_idle = True
        self.exported = 0
        self.faults: list[str] = []

    def tick(self) -> None:
        """Call it once a step. It never both stops a profile and starts one."""
        is_in_range = self._random.random() < 0.5 and self._ranges.allows_another
        with record_function("housekeeping") if is_in_range else nullcontext():
            next(self._ticks)

    def _profiles(self) -> Iterator[None]:
        rng = self._random
        while True:
            # Some gaps are long enough for a whole capture.
            yield from [None] * rng.randint(1, rng.choice((3, 20, 100)))
            self._ranges.close_those_of_a_profile()
            self.is_idle, self._ranges.is_in_profile = False, True
            yield from rng.choice((self._plain, self._scheduled))(rng.randint(1, 8))
            self.is_idle, self._ranges.is_in_profile = True, False

    def _plain(self, active: int) -> Iterator[None]:
        with profile(activities=[ProfilerActivity.CPU], record_shapes=self._random.random() < 0.3) as running:
            yield from [None] * active
        self._export(running, active, "plain")

    def _scheduled(self, active: int) -> Iterator[None]:
        wait, warmup, repeat = (self._random.randint(1, most) for most in (4, 4, 2))
        kind, before = f"wait={wait} warmup={warmup} repeat={repeat}", self.exported
        with profile(
            activities=[ProfilerActivity.CPU],
            schedule=schedule(wait=wait, warmup=warmup, active=active, repeat=repeat),
            on_trace_ready=lambda ready: self._export(ready, active, kind),
        ) as running:
            for _ in range(repeat):
                self._ranges.close_those_of_a_profile()
                for _ in range(wait + warmup + active):
                    yield
                    running.step()
        if self.exported - before != repeat:
            self.faults.append(f"a schedule ({kind}) gave {self.exported - before} profiles")

    def _export(self, finished: profile, active: int, kind: str) -> None:
        self.exported += 1
        path = Path(ledger.path(f"profile{self.exported}.json"))
        finished.export_chrome_trace(str(path))
        found = sum(e.get("name") == self._operator for e in json.loads(path.read_bytes())["traceEvents"])
        if found == active * _ADDMM_PER_STEP:
            path.unlink()
        else:
            self.faults.append(f"{path.name} ({kind}) has {found} of {self._operator} for {active} steps")
