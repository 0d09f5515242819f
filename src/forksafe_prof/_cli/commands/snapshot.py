"""fsprof snapshot"""

import sys
import time
from collections.abc import Iterator
from typing import Any

import click

from forksafe_prof._base import fsprof_dir
from forksafe_prof._base.output import check_output, default_output
from forksafe_prof._base.units import MS_NS, SECOND_NS, format_duration, format_size
from forksafe_prof._cli import cluster_trace, filters, hosts, options, terminal
from forksafe_prof._cli.frames import describe_frames
from forksafe_prof._cli.summary import CaptureSummary
from forksafe_prof._control.cluster import capturing
from forksafe_prof._control.cluster.fleet import Cluster, Fleet
from forksafe_prof._control.local.snapshot import take_snapshot

_MOST_WORKERS = 4
_MOST_THREADS = 4
_MOST_SPANS = 8
_MOST_FRAMES = 12
_STATES = {
    "running": "running",
    "sleep": "asleep",
    "gil": "waiting for the GIL",
    "disk": "waiting for the disk",
}
_STATES |= {wait: f"waiting for a {wait}" for wait in ("core", "lock", "pipe", "socket", "child")}


@click.command("snapshot")
@click.option(
    "--last",
    metavar="DURATION",
    callback=options.duration_ns,
    help="How far to look back, where the rings allow.  [default: as the job was started]",
)
@filters.filter_options
@options.output_options
@hosts.cluster_options
@options.json_option
def command(
    cluster: Cluster | None,
    last: int | None,
    pids: tuple[int, ...],
    job: str,
    role: str,
    output: str | None,
    per_process: bool,
    as_json: bool,
) -> None:
    """Write the flight recorder's past as a trace, with workers that died in it.

    The job must have been started with FSPROF_FLIGHT=30s, `fsprof run --flight 30s` or `flight` in its config
    file. It is not paused, and may have ended.
    """
    path = default_output() if output is None else output
    if cluster:
        request = hosts.filters(cluster, pids, job, role) | {"last_ns": last}
        sys.exit(_take_on_hosts(cluster, request, path, per_process, as_json))
    path = check_output(path)
    snapshot = take_snapshot(fsprof_dir.locate(), filters.select(pids, job, role), path, last, per_process)
    summary = CaptureSummary()
    result = summary.export(snapshot.capture, snapshot.observed, path, per_process)
    if as_json:
        return terminal.print_json(summary.as_data(result) | {"vanished": snapshot.vanished}, sys.stdout)
    show_vanished(snapshot.vanished)
    return summary.show(result, as_json, sys.stdout)


def _take_on_hosts(
    cluster: Cluster, request: dict[str, Any], path: str, per_process: bool, as_json: bool
) -> int:
    vanished: list[dict[str, Any]] = []

    def record(fleet: Fleet) -> list[str]:
        vanished.extend(capturing.snapshot(fleet, request))
        return []

    gathered = cluster_trace.take(cluster, record, path, per_process)
    if not as_json:
        show_vanished(vanished, names_hosts=True)
    cluster_trace.show(gathered, as_json, vanished=vanished)
    return cluster_trace.exit_code(gathered)


def show_vanished(workers: list[dict[str, Any]], names_hosts: bool = False) -> None:
    """Describes workers that ended without running their exit handlers, the likeliest to be killed first.

    A kill cannot be told from os._exit(), by which every pool worker ends. A worker that ended inside a span,
    or with much memory, is more likely to have been killed.
    """
    ranked = sorted(
        workers,
        key=lambda worker: (any(t["open_spans"] for t in worker["threads"]), worker["resident_bytes"] or 0),
        reverse=True,
    )
    lines = [line for worker in ranked[:_MOST_WORKERS] for line in (*_describe(worker, names_hosts), "")]
    if ranked[_MOST_WORKERS:]:
        lines += [f"... and {len(ranked) - _MOST_WORKERS} more ended that way; --json lists them all", ""]
    for line in lines:
        terminal.write_line(line, sys.stdout)


def _describe(worker: dict[str, Any], names_host: bool) -> Iterator[str]:
    when = time.strftime("%H:%M:%S", time.localtime(worker["last_seen"]))
    memory = f", with {format_size(worker['resident_bytes'])} resident" if worker["resident_bytes"] else ""
    who = f"pid {worker['pid']} ({terminal.shorten(worker['role'], 60)})"
    who += f" on {worker['host']}" if names_host else ""
    yield f"{who} was killed, crashed or called os._exit(). It was last seen at {when}{memory}."
    threads = sorted(
        worker["threads"], key=lambda thread: (not thread["open_spans"], thread["tid"] != worker["pid"])
    )
    for thread in threads[:_MOST_THREADS]:
        yield f"  thread {thread['tid']}" + (
            f' "{terminal.shorten(thread["name"], 60)}"' if thread["name"] else ""
        )
        if spans := thread["open_spans"]:
            yield "    in span: " + " > ".join(
                ["..."] * (len(spans) > _MOST_SPANS) + list(map(_span, spans[-_MOST_SPANS:]))
            )
        if thread["last_ended_span"]:
            yield f"    last span that ended: {_span(thread['last_ended_span'])}"
        if frames := thread["frames"]:
            depth = len(frames) + thread["left_out"]
            age_ns = round(worker["sample_age_s"] * SECOND_NS)
            yield "    last sampled stack" + (
                f", {format_duration(age_ns)} earlier:" if age_ns > MS_NS else ":"
            )
            yield from (f"      {line}" for line in describe_frames(frames[-_MOST_FRAMES:], depth))
            if doing := _doing(thread):
                yield f"    it was {doing}"
    if threads[_MOST_THREADS:]:
        yield f"  ... and {len(threads) - _MOST_THREADS} more threads"


def _doing(thread: dict[str, Any]) -> str:
    """Empty for a wait of no known kind."""
    words, subject = _STATES.get(thread["state"], ""), terminal.shorten(thread["subject"], 60)
    if words and subject:
        words += f", held by {subject}" if thread["state"] == "gil" else f" ({subject})"
    return f"{words}, with the GIL" if words and thread["holds_gil"] else words


def _span(span: dict[str, Any]) -> str:
    args = ", ".join(f"{key}={terminal.shorten(value, 40)}" for key, value in span["args"].items())
    return terminal.shorten(f"{span['name']}({args})" if args else span["name"], 160)
