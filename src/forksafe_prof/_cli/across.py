"""A trace of many hosts: Ctrl-C, and the table that says what became of each host and process."""

import contextlib
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import Callable

from forksafe_prof._cli import hosts, terminal, verdict, watching
from forksafe_prof._cluster.fleet import Cluster, Fleet
from forksafe_prof._cluster.gathering import Destination, Gathered, gather
from forksafe_prof._errors import FsprofError
from forksafe_prof._units import format_duration, format_size

_MOST_ROWS = 40
_RANK = re.compile(r" *rank [0-9]+")
_TROUBLE = ("busy", "unresponsive", "failed")


def take(
    cluster: Cluster, record: Callable[[Fleet], list[str]], path: str, per_process: bool, as_json: bool
) -> int:
    """`record` has every host record, and returns notes. Returns the exit code."""
    destination = Destination.checked(path, per_process, cluster.hosts)
    with contextlib.ExitStack() as outer, contextlib.ExitStack() as talking:
        signals = talking.enter_context(watching.interruptions())
        show_hosts = talking.enter_context(hosts.progress_by_host())
        interrupts = _Interrupts(signals)

        def on_tick(fleet: Fleet) -> None:
            interrupts.act(fleet)
            show_hosts(fleet)

        bars: list[Callable[[str, float], None]] = []

        def on_merging(fraction: float) -> None:
            if not bars:
                talking.close()
                before = signal.signal(signal.SIGTERM, signal.default_int_handler)
                talking.callback(signal.signal, signal.SIGTERM, before)
                bars.append(talking.enter_context(terminal.progress_bar()))
            bars[0]("merging", fraction)

        fleet = outer.enter_context(Fleet(cluster, on_tick))
        notes = record(fleet)
        gathered = gather(fleet, destination, on_merging)
    if interrupts.ended_early:
        notes.append("the capture was ended early by a signal")
    _show(gathered, notes, as_json)
    processes = [process for each in gathered.summaries.values() for process in each["processes"]]
    if not any(process["start_us"] is not None for process in processes):
        return 1
    in_trouble = any(map(hosts.is_in_trouble, gathered.hosts)) or any(
        p["outcome"] in _TROUBLE for p in processes
    )
    return 3 if in_trouble else 0


class _Interrupts:
    """The first signal ends the capture and keeps it. The next stops waiting for hosts that are behind."""

    def __init__(self, count_signals: Callable[[], int]) -> None:
        self._count_signals = count_signals
        self._handled = 0
        self.ended_early = False

    def act(self, fleet: Fleet) -> None:
        if self._count_signals() == self._handled:
            return
        self._handled += 1
        if not fleet.has_begun:
            raise FsprofError("interrupted before anything was recorded")
        for host in fleet.busy:
            if self._handled == 1:
                host.send("stop")
                self.ended_early = self.ended_early or len(host.clock) == 1
            else:
                fleet.drop(host, "a second signal ended the wait for it", "unresponsive")


def _show(gathered: Gathered, notes: list[str], as_json: bool) -> None:
    summaries = gathered.summaries
    alike: dict[str, list[str]] = {}
    for entry in gathered.hosts:
        if entry["host"] in summaries:
            for note in filter(None, [entry["reason"], *summaries[entry["host"]]["notes"]]):
                alike.setdefault(note, []).append(entry["host"])
    notes = notes + [f"on {hosts.some_of(names)}, {note}" for note, names in alike.items()]
    rows = [(name, *row) for name, each in summaries.items() for row in each["rows"]]
    hosts.say_what_is_missing(gathered.hosts)
    if as_json:
        data = {
            "files": gathered.files,
            "duration_s": gathered.duration_ns / 1e9,
            "notes": notes,
            "hosts": gathered.hosts,
            "top_finding": verdict.top_finding(gathered.files).finding if gathered.files else None,
            "programs": [p | {"host": name} for name, each in summaries.items() for p in each["programs"]],
            "processes": [process for each in summaries.values() for process in each["processes"]],
        }
        return terminal.print_json(data, sys.stdout)
    _print_processes(rows)
    for note in notes:
        terminal.write_line(f"Note: {note}.", sys.stdout)
    if gathered.files:
        bound_us = max(entry.get("clock_uncertainty_us", 0) for entry in gathered.hosts)
        terminal.write_line(
            f"Traced {len(summaries)} of {len(gathered.hosts)} hosts; "
            f"each clock is corrected to within {bound_us / 1000:.2f} ms",
            sys.stdout,
        )
        print_files(gathered.files, gathered.duration_ns)
    return None


def _print_processes(rows: list[tuple[str, ...]]) -> None:
    # With too many to read, those in trouble are shown first, and then the ranks.
    ranked = sorted(
        range(len(rows)), key=lambda i: (rows[i][3] not in _TROUBLE, not _RANK.fullmatch(rows[i][2]))
    )
    if rows:
        shown = [rows[index] for index in sorted(ranked[:_MOST_ROWS])]
        terminal.print_table(
            ("HOST", "PID", "ROLE", "OUTCOME", "TOP FUNCTIONS (% of a core)"), shown, sys.stdout
        )
    if hidden := Counter(rows[index][3] for index in ranked[_MOST_ROWS:]):
        counts = ", ".join(f"{count} {outcome}" for outcome, count in hidden.items())
        terminal.write_line(f"... and {counts}; the trace and --json list them all", sys.stdout)


def print_files(files: list[str], duration_ns: int) -> None:
    size = format_size(sum(map(os.path.getsize, files)))
    others = f" and {len(files) - 1} more" if len(files) > 1 else ""
    terminal.write_line(f"Wrote {files[0]}{others} ({format_duration(duration_ns)}, {size})", sys.stdout)
    verdict.show(files, sys.stdout)
