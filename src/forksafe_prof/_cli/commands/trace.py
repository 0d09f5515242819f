"""fsprof trace"""

import importlib
import signal
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from forksafe_prof._base import fsprof_dir
from forksafe_prof._base.output import check_output, default_output
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._cli import filters, hosts, options, signals, terminal
from forksafe_prof._cli.summary import CaptureSummary, exit_code
from forksafe_prof._control.cluster import capturing
from forksafe_prof._control.cluster.fleet import Cluster
from forksafe_prof._control.daemon.remote import extra_kinds
from forksafe_prof._control.local.capturing import (
    STEP_TIMEOUT_NS,
    CaptureProgress,
    NoMatchError,
    Request,
    take_capture,
)
from forksafe_prof._export.results import Result
from forksafe_prof._spool.capture import StepPlan

if TYPE_CHECKING:
    from forksafe_prof._control.dynolog.protocol.config import Config

_DEFAULT_DURATION_NS = 2 * SECOND_NS


@click.command("trace")
@click.option(
    "-d",
    "--duration",
    metavar="DURATION",
    callback=options.duration_ns,
    help="How long to record: 500ms, 2s, 1.5, 1m.  [default: 2s]",
)
@click.option("--steps", metavar="N", type=click.IntRange(1), help="Record N whole steps, not a duration.")
@click.option(
    "--timeout",
    metavar="DURATION",
    callback=options.duration_ns,
    help="With --steps: end if no step comes for this long.  [default: 30s]",
)
@filters.filter_options
@options.output_options
@options.capture_options
@hosts.cluster_options
@click.option(
    "--kineto-config",
    metavar="FILE",
    type=options.FILE,
    help="Take the capture that this Kineto config describes. Flags beat it.",
)
@options.json_option
def command(kineto_config: str | None, **flags: Any) -> None:
    """Capture running workers: by default, all of them.

    Ctrl-C ends the capture early and keeps what was recorded. Exits 0 if every match was traced, 3 if only
    some were, 1 if none was, and 2 on bad usage.
    """
    parsed = None
    if kineto_config is not None:
        from forksafe_prof._control.dynolog.capture.flags import fill_in

        parsed = fill_in(flags, kineto_config, terminal.say)
    sys.exit(_trace(parsed, **flags))


def _trace(
    kineto_config: "Config | None",
    cluster: Cluster | None,
    duration: int | None,
    steps: int | None,
    timeout: int | None,
    pids: tuple[int, ...],
    job: str,
    role: str,
    output: str | None,
    per_process: bool,
    as_json: bool,
    **given: object,
) -> int:
    if steps and duration:
        raise click.UsageError("give -d or --steps, not both; --timeout limits the wait for a step")
    if timeout and not steps:
        raise click.UsageError("--timeout goes with --steps")
    path = default_output() if output is None else output
    duration = None if steps else duration or _DEFAULT_DURATION_NS
    timeout, chosen = timeout or STEP_TIMEOUT_NS, options.with_defaults(given)
    if cluster:
        from forksafe_prof._cli import cluster_trace  # slow to import, and a local capture does not need it

        wanted = hosts.filters(cluster, pids, job, role) | {"options": chosen}
        wanted |= {"duration_ns": duration, "steps": steps, "step_timeout_ns": timeout}
        gathered = cluster_trace.take(
            cluster, lambda fleet: capturing.record(fleet, wanted), path, per_process
        )
        cluster_trace.show(gathered, as_json)
        return cluster_trace.exit_code(gathered)
    plan = StepPlan(steps) if steps else None
    request = Request(
        filters.select(pids, job, role),
        chosen,
        check_output(path),
        duration,
        plan,
        timeout,
        per_process=per_process,
    )
    return _take_here(request, kineto_config, as_json)


def _take_here(request: Request, kineto_config: "Config | None", as_json: bool) -> int:
    def on_progress(progress: CaptureProgress) -> None:
        # The final table needs these. Import them while we only wait, so that the result shows sooner.
        for module in ("rich.console", "rich.table"):
            importlib.import_module(module)
        label, fraction = signals.describe(request, progress)
        show(f"{label} (Ctrl-C to end)", fraction)

    directory, summary, with_kineto = fsprof_dir.locate(), CaptureSummary(), None
    if kineto_config or "kineto-list" in extra_kinds(directory):  # only such a daemon knows Kineto clients
        from forksafe_prof._control.dynolog.capture.trace_command import CaptureWithKineto

        with_kineto = CaptureWithKineto(directory, request, kineto_config, terminal.say)
    take = with_kineto.take if with_kineto else partial(take_capture, directory, request, warn=terminal.say)
    # From here on a TERM asks only for the trace, however often it comes: a KILL may follow.
    received: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        with signals.interruptions(received) as count_signals, terminal.progress_bar() as show:
            taken = take(lambda: count_signals() > 0, on_progress)
    except NoMatchError as found:
        terminal.say(message := filters.why_no_match(directory, request.selection, found))
        if as_json:
            summary.show(Result([], [], 0, [message]), as_json, sys.stdout)
        return 1
    result, was_ended_early = Result([], [], 0, []), bool(received)
    if taken:
        is_hurried = signal.SIGTERM in received
        result = summary.export(
            *taken, request.output, request.per_process, thins=True, is_hurried=is_hurried
        )
    if with_kineto:
        with_kineto.complete(result, has_workers=bool(taken))
    if was_ended_early:
        result.notes.append("the capture was ended early by a signal")
    summary.show(result, as_json, sys.stdout)
    return exit_code(result)
