"""The PyTorch storms and their sizes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from stress.pytorch import compiling, training
from stress.supervisor import Supervisor


@dataclass(frozen=True)
class TorchStorm:
    run: Callable[[Supervisor, str, int, str | None], None]
    count: int  # of rounds or captures, in a full run
    least: int
    modes: tuple[str, ...] = ("windows", "off")
    most_per_run: float = math.inf

    def shares(self, scale: float) -> list[int]:
        """The count, split into runs that can go side by side."""
        count = max(math.ceil(self.count * scale), self.least)
        runs = max(math.ceil(count / self.most_per_run), 1)
        return [len(range(first, count, runs)) for first in range(runs)]


STORMS = {
    "operators": TorchStorm(training.operators, 200, least=2 * len(training.KINDS), modes=("windows",)),
    "user-profiler": TorchStorm(training.user_profiler, 100, least=2 * len(training.KINDS)),
    "compile-pool": TorchStorm(compiling.run, 200, least=2, most_per_run=25),
}
