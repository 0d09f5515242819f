"""A trace of many hosts: Ctrl-C, and the table that says what became of each host and process."""

import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial

from forksafe_prof._base.errors import FsprofError
from forksafe_prof._cli import hosts, signals, terminal, top_finding
from forksafe_prof._cli.summary import show_files
from forksafe_prof._control.cluster import agent_requests
from forksafe_prof._control.cluster.fleet import Cluster, Fleet
from forksafe_prof._control.cluster.gathering import Destination, Gathered, has_recording, write_out
from forksafe_prof._formats import temporaries

_MOST_ROWS = 40
_RANK = re.compile(r" *rank [0-9]+")
_TROUBLE = ("busy", "unresponsive", "failed")


def take(cluster: Cluster, record: Callable[[Fleet], list[str]], path: str, per_process: bool) -> Gathered:
    """Records, fetches and merges. `record` makes every host record, and returns notes on the capture."""
    destination = Destination.checked(path, per_process, cluster.hosts)
    hosts.unwind_on_signals()
    temporaries.prepare()
    with Fleet(cluster) as fleet, destination.scratch_folder() as folder:
        with signals.interruptions() as count_signals, hosts.progress_by_host() as show_hosts:
            interrupts = _Interrupts(count_signals)
            fleet.watchers = [interrupts.act, show_hosts, partial(_tell_news, set())]
            notes = record(fleet)
            recordings = agent_requests.fetch(fleet, folder, per_process)
        fleet.watchers = []
        with terminal.progress_bar() as show_bar:
            gathered = write_out(fleet, recordings, destination, lambda done: show_bar("merging", done))
    gathered.notes += notes + ["the capture was ended early by a signal"] * interrupts.ended_early
    return gathered


def _tell_news(told: set[str], fleet: Fleet) -> None:
    """Many hosts may have the same, which is told for the first."""
    for host in fleet.hosts:
        while host.news:
            if (news := host.news.pop(0)) not in told:
                told.add(news)
                terminal.say(f"{host.name}: {news}")


def exit_code(gathered: Gathered) -> int:
    if not gathered.has_recording():
        return 1
    processes = [process for each in gathered.summaries.values() for process in each["processes"]]
    return 3 if any(each["outcome"] in _TROUBLE for each in (*gathered.hosts, *processes)) else 0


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
                self.ended_early = fleet.is_recording
            else:
                fleet.drop(host, "a second signal ended the wait for it", "unresponsive")


def show(gathered: Gathered, as_json: bool, **more_data: object) -> None:
    summaries = gathered.summaries
    alike: dict[str, list[str]] = {}
    for entry in gathered.hosts:
        if entry["host"] in summaries:
            for note in filter(None, [entry["reason"], *summaries[entry["host"]]["notes"]]):
                alike.setdefault(note, []).append(entry["host"])
    notes = gathered.notes + [f"on {hosts.some_of(names)}, {note}" for note, names in alike.items()]
    rows = [(name, *row) for name, each in summaries.items() for row in each["rows"]]
    hosts.say_what_is_missing(gathered.hosts)
    if as_json:
        data = {
            "files": gathered.files,
            "duration_s": gathered.duration_ns / 1e9,
            "notes": notes,
            "hosts": gathered.hosts,
            "top_finding": top_finding.find(gathered.files).finding if gathered.has_recording() else None,
            "programs": [p | {"host": name} for name, each in summaries.items() for p in each["programs"]],
            "processes": [process for each in summaries.values() for process in each["processes"]],
        }
        return terminal.print_json(data | more_data, sys.stdout)
    _print_processes(rows)
    for note in notes:
        terminal.write_line(f"Note: {note}.", sys.stdout)
    if gathered.has_recording():
        bound_us = max(entry.get("clock_uncertainty_us", 0) for entry in gathered.hosts)
        terminal.write_line(
            f"Traced {sum(map(has_recording, summaries.values()))} of {len(gathered.hosts)} hosts; "
            f"each clock is corrected to within {bound_us / 1000:.2f} ms",
            sys.stdout,
        )
    show_files(gathered.files, gathered.duration_ns, gathered.has_recording(), sys.stdout)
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
