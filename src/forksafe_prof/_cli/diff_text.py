"""A comparison as text for the terminal."""

from typing import IO, Any

from forksafe_prof._cli import terminal
from forksafe_prof._cli.cells import place, seconds
from forksafe_prof._report.diff.comparison import BUSY_SHARE, SAME, Comparison
from forksafe_prof._report.diff.runs import RUN, SECOND, STEP
from forksafe_prof._report.findings.finding import counted

_MOST_ROWS = 10
_FOR = {STEP: "in one step", RUN: "in the whole run", SECOND: "in one second"}


def show_comparison(comparison: Comparison, file: IO[str]) -> None:
    per, changes = comparison["per"], comparison["changes"]
    for name in ("before", "after"):
        terminal.write_line(f"{name.upper() + ':':7} {_about(comparison[name])}", file)
    if per != SECOND:
        terminal.write_line("", file)
        times = _from_to(comparison["before_s"], comparison["after_s"])
        terminal.write_line(f"{per.capitalize()}: {times}, {_verdict(comparison)}", file)
    if per == STEP and comparison["runs_are_comparable"]:
        times = _from_to(comparison["before"]["duration_s"], comparison["after"]["duration_s"])
        terminal.write_line(f"Run: {times}", file)
    if not changes:
        terminal.write_line("", file)
        terminal.write_line("No function, operator or kernel changed by more than noise.", file)
    for kind in dict.fromkeys(change["kind"] for change in changes):
        rows = [change for change in changes if change["kind"] == kind]
        _show_table(f"{kind.capitalize()}s: time {_FOR[per]}, summed over a role's processes", rows, file)
    _show_table("Perhaps noise: a longer trace would tell", comparison["unsure"], file)
    _show_table("Phases of a step", comparison["phases"], file)
    _show_table("Waits for other threads, processes or a GPU", comparison["waits"], file)
    _show_table("Outside the steps, in the whole run", comparison["outside_steps"], file)
    if comparison["notes"]:
        terminal.write_line("", file)
    for note in comparison["notes"]:
        terminal.paragraph(note, "Note: ", file)


def _verdict(comparison: Comparison) -> str:
    if comparison["verdict"] != SAME:
        return str(comparison["verdict"])
    shorter, longer = sorted(("before", "after"), key=lambda name: comparison[f"{name}_s"])
    busier = (comparison[longer]["other_work_share"] or 0) - (comparison[shorter]["other_work_share"] or 0)
    return "within noise" + f": the machine was busier in {longer.upper()}" * (busier >= BUSY_SHARE)


def _about(run: dict[str, Any]) -> str:
    steps = f", {counted(run['steps'], 'step')}" if run["steps"] else ""
    processes = counted(run["processes"], "process", "processes")
    return f"{run['file']}: {seconds(run['duration_s'])}, {processes}{steps}"


def _from_to(before_s: float, after_s: float) -> str:
    return f"{seconds(before_s)} -> {seconds(after_s)} ({_ratio(before_s, after_s)})"


def _ratio(before_s: float, after_s: float) -> str:
    if not before_s or not after_s:
        return "added" if after_s else "removed"
    return f"{after_s / before_s - 1:+.0%}" if after_s < 3 * before_s else f"x{after_s / before_s:,.1f}"


def _show_table(title: str, changes: list[dict[str, Any]], file: IO[str]) -> None:
    if not changes:
        return
    terminal.write_line("", file)
    terminal.write_line(f"== {title}", file)
    headings = "   CHANGE", "", "  BEFORE", "   AFTER", "ROLE", "NAME"
    terminal.print_table(headings, [_row(change) for change in changes[:_MOST_ROWS]], file)
    if len(changes) > _MOST_ROWS:
        terminal.write_line(f"--json lists {len(changes) - _MOST_ROWS:,} more.", file)


def _row(change: dict[str, Any]) -> tuple[str, ...]:
    before_s, after_s = change["before_s"], change["after_s"]
    name = place(change)
    if change["inside"]:
        name += f", in {place(change['inside'])}"
    if change["moved"]:
        name += f", {'from' if after_s else 'to'} {terminal.shorten(change['moved'], 40)}"
    return (
        f"{'+-'[after_s < before_s] + seconds(abs(after_s - before_s)):>9}",
        "moved" if change["moved"] else _ratio(before_s, after_s),
        f"{seconds(before_s):>8}",
        f"{seconds(after_s):>8}",
        terminal.shorten(change["role"], 30),
        name,
    )
