"""How many of a process's sampled stacks are not whole, and the notes that say so."""

from collections.abc import Iterable
from dataclasses import dataclass

from forksafe_prof._spool.sample import Sample


@dataclass(slots=True)
class SampleCounts:
    """Of Python threads. A stretch in which a thread did not change can be one sample, however long."""

    count: int = 0
    cut: int = 0
    torn: int = 0

    def add(self, sample: Sample) -> None:
        self.count += not sample.is_native
        self.cut += bool(sample.cut)
        self.torn += sample.is_torn


def stack_notes(processes: Iterable[SampleCounts], least_torn_share: float = 0) -> list[str]:
    count = cut = torn = 0
    for counts in processes:
        count, cut, torn = count + counts.count, cut + counts.cut, torn + counts.torn
    notes = []
    if cut:
        notes.append(
            f"in {cut:,} of {count:,} samples the stack was too deep to keep whole, so its middle was cut"
        )
    if torn > least_torn_share * count:
        notes.append(
            f"in {torn:,} of {count:,} samples the stack was torn: it changed while it was read, "
            "so its outer frames are unknown"
        )
    return notes
