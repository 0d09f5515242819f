"""What one run counted."""

from collections import Counter
from dataclasses import dataclass, field

# Any of these above zero fails the run.
MISSES = (
    "hangs",
    "crashes",
    "lost_events",
    "duplicated_events",
    "phantom_workers",
    "failed_captures",
    "changed_results",
    "leaked_descriptors",
    "leaked_threads",
    "leaked_mappings",
    "leaked_files",
    "leaked_processes",
    "memory_leaks",
    "fork_warnings",
    "stderr_lines",
    "missed_targets",
)
_MOST_DETAILS = 5  # of each kind


@dataclass
class Tally:
    name: str
    mode: str
    seconds: float = 0
    counts: Counter[str] = field(default_factory=Counter)
    figures: dict[str, float] = field(default_factory=dict)
    # Children that owed spans to a trace, and those with none lost; by "start/WAY" and "end/WAY".
    owing: Counter[str] = field(default_factory=Counter)
    kept: Counter[str] = field(default_factory=Counter)
    details: list[str] = field(default_factory=list)
    kept_folder: str | None = None

    def miss(self, kind: str, detail: str, count: int = 1) -> None:
        assert kind in MISSES
        if count > 0:
            if sum(line.startswith(kind) for line in self.details) < _MOST_DETAILS:
                self.details.append(f"{kind}: {detail}")
            self.counts[kind] += count

    @property
    def passed(self) -> bool:
        return not any(self.counts[kind] for kind in MISSES)
