"""fsprof merge"""

import os
import sys

import click

from forksafe_prof._base.errors import UsageError
from forksafe_prof._base.output import check_output, default_output
from forksafe_prof._base.units import format_duration
from forksafe_prof._cli import hosts, options, terminal, top_finding
from forksafe_prof._cli.summary import show_files
from forksafe_prof._control.cluster.merging import Part, SummaryData, merge
from forksafe_prof._formats import temporaries
from forksafe_prof._report.diff import two_runs


@click.command("merge")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=options.FILE)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=options.FILE,
    help="The joined trace.  [default: fsprof-<date>-<time>.json]",
)
@options.json_option
def command(files: tuple[str, ...], output: str | None, as_json: bool) -> None:
    """Join traces that were made separately, ours or Kineto's.

    They are lined up by the clocks of the hosts that made them.
    """
    path = check_output(default_output() if output is None else output)
    distinct = {os.path.realpath(file): file for file in files}
    if os.path.realpath(path) in distinct:
        raise UsageError(f"{output} is one of the files to merge; choose another name for the result")
    hosts.unwind_on_signals()
    temporaries.prepare()
    with terminal.progress_bar() as show:
        summary, has_events = merge(
            [Part(file) for file in distinct.values()], path, (), lambda done: show("merging", done)
        )
    notes = two_runs.remarks(list(distinct.values()), summary["processes"])
    notes = notes or _check_overlap(summary["processes"])
    if as_json:
        data = {"files": [path], "duration_s": summary["duration_us"] / 1e6, "notes": notes}
        data["top_finding"] = top_finding.find([path]).finding
        return terminal.print_json(
            data | {k: summary[k] for k in ("hosts", "programs", "processes")}, sys.stdout
        )
    for note in notes:
        terminal.write_line(f"Note: {note}.", sys.stdout)
    counts = f"{len(summary['processes'])} processes on {len(summary['hosts'])} hosts"
    terminal.write_line(f"Merged {len(distinct)} files: {counts}", sys.stdout)
    return show_files([path], round(summary["duration_us"] * 1000), has_events, sys.stdout)


def _check_overlap(processes: list[SummaryData]) -> list[str]:
    starts_us: dict[str, float] = {}
    ends_us: dict[str, float] = {}
    for process in processes:
        host, start_us, end_us = process["host"], process.get("start_us"), process.get("end_us")
        if start_us is not None and end_us is not None:
            starts_us[host] = min(starts_us.get(host, start_us), start_us)
            ends_us[host] = max(ends_us.get(host, end_us), end_us)
    if not starts_us or (gap_us := max(starts_us.values()) - min(ends_us.values())) <= 0:
        return []
    early, late = min(ends_us, key=ends_us.__getitem__), max(starts_us, key=starts_us.__getitem__)
    gap = format_duration(round(gap_us * 1000))
    return [f"{late} begins {gap} after {early} ends; if they ran together, their clocks disagree"]
