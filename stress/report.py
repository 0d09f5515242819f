"""Adds the runs up, for people or as JSON."""

import os
import platform
import sys
from collections import Counter
from typing import Any

from stress.tally import MISSES, Tally

_TOTALS = ("forks", "children", "captures", "committed_events")
_TORCH_TOTALS = ("rounds", "tasks_in_windows", "steps", "operators", "user_profiles")
_GROWTH = ("memory_growth_kib", "helper_growth_kib", "object_growth")


def summarise(tallies: list[Tally], seed: int, seconds: float) -> dict[str, Any]:
    counts, owing, kept = Counter[str](), Counter[str](), Counter[str]()
    for tally in tallies:
        counts.update(tally.counts)
        owing.update(tally.owing)
        kept.update(tally.kept)
    return {
        "passed": all(tally.passed for tally in tallies),
        "seed": seed,
        "python": platform.python_version() + sys.abiflags,
        "cores": len(os.sched_getaffinity(0)),
        "seconds": round(seconds, 1),
        "totals": {name: counts[name] for name in (*_TOTALS, *MISSES)} | dict(counts),
        "largest_growth": {
            name: max(t.figures.get(name, 0) for t in tallies)
            for name in _GROWTH
            if any(name in t.figures for t in tallies)
        },
        "children_kept": {way: {"kept": kept[way], "of": owing[way]} for way in sorted(owing, reverse=True)},
        "runs": [_as_data(tally) for tally in tallies],
    }


def _as_data(tally: Tally) -> dict[str, Any]:
    return {
        "name": tally.name,
        "mode": tally.mode,
        "passed": tally.passed,
        "seconds": round(tally.seconds, 1),
        "counts": dict(tally.counts),
        "figures": {name: round(value, 2) for name, value in tally.figures.items()},
        "details": tally.details,
        "kept_folder": tally.kept_folder,
    }


def describe_run(tally: Tally) -> str:
    numbers = [f"{tally.counts[name]:,} {name}" for name in _TOTALS + _TORCH_TOTALS if tally.counts[name]]
    numbers += [f"{name} {value:.4g}" for name, value in tally.figures.items() if name not in _GROWTH]
    verdict = "ok" if tally.passed else "FAILED"
    head = f"{verdict:6} {tally.name:15} {tally.mode:8} {tally.seconds:5.1f} s  {', '.join(numbers)}"
    kept = [f"its ledger, logs and traces are kept in {tally.kept_folder}"] if tally.kept_folder else []
    return "\n    ".join([head, *(line for text in tally.details + kept for line in text.splitlines())])


def _in_one_line(detail: str) -> str:
    first, *rest = detail.strip().splitlines()
    return (f"{first} ... {rest[-1].strip()}" if rest else first)[:400]


def describe_summary(summary: dict[str, Any], tallies: list[Tally]) -> str:
    """It ends with the runs that failed, and why."""
    lines = ["", "Children with every committed span in the trace"] if summary["children_kept"] else []
    for way, row in summary["children_kept"].items():
        share = row["kept"] * 1000 // row["of"] / 10  # rounded down: 100% means all
        lines.append(f"  {way.replace('/', ': '):28} {row['kept']:8,} of {row['of']:<8,} {share:5.1f}%")
    for title, name in (("Totals", "totals"), ("Largest growth in one run", "largest_growth")):
        rows = [f"  {k.replace('_', ' '):28} {v:8,}" for k, v in summary[name].items()]
        lines += ["", title, *rows] if rows else []
    verdict = "Passed" if summary["passed"] else "FAILED"
    setting = f"Python {summary['python']}, {summary['cores']} cores, --seed {summary['seed']}"
    lines += ["", f"{verdict} in {summary['seconds']:.0f} s ({setting})"]
    for tally in tallies:
        lines += [f"FAILED {tally.name} {tally.mode}: {_in_one_line(text)}" for text in tally.details]
    return "\n".join(lines)
