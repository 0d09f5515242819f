"""What thinning did to a capture, in words."""

from collections.abc import Sequence

from forksafe_prof._base.units import format_duration
from forksafe_prof._export.results import ProcessResult
from forksafe_prof._formats.conventions import THINNING_NOTE


def thinning_notes(processes: Sequence[ProcessResult]) -> list[str]:
    parts = []
    if coarse := [process.coarse for process in processes if process.coarse]:
        until, period = (format_duration(max(column)) for column in zip(*coarse, strict=True))
        parts.append(f"the timeline of its first {until} has one sample in {period}, while totals count all")
    if left_out := [process.left_out for process in processes if process.left_out]:
        until, events = format_duration(max(row[0] for row in left_out)), sum(row[1] for row in left_out)
        parts.append(f"{events:,} short spans and other events of its first {until} are only counted")
    if folded := [process.folded for process in processes if process.folded]:
        parts.append(f"{sum(folded):,} workers that came and went are shown as {len(folded):,}")
    return [f"{THINNING_NOTE}, {', and '.join(parts)}"] if parts else []
