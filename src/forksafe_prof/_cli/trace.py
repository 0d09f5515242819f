"""fsprof trace"""

import contextlib
import importlib
import shlex
import signal
import sys
from collections.abc import Callable, Iterator

import click

from forksafe_prof import _home, _procfs
from forksafe_prof._cli import advice, options, summary, terminal
from forksafe_prof._export.results import Result
from forksafe_prof._native import core
from forksafe_prof._output import check_output, default_output
from forksafe_prof._outside.taking import STEP_TIMEOUT_NS, NoMatchError, Progress, Request, take_capture
from forksafe_prof._spool.capture import StepPlan
from forksafe_prof._spool.selection import Selection
from forksafe_prof._units import SECOND_NS, format_duration, format_size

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
@click.option(
    "--pid", "pids", metavar="PID", type=click.IntRange(1), multiple=True, help="It and its descendants."
)
@click.option("--job", metavar="JOB", default="", help="Only this job.")
@click.option("--role", metavar="GLOB", default="", help="Only roles that match.")
@options.output_options
@options.capture_options
@options.json_option
def command(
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
) -> None:
    """Capture running workers: by default, all of them.

    Ctrl-C ends the capture early and keeps what was recorded. Exits 0 if every match was traced, 3 if only
    some were, 1 if none was, and 2 on bad usage.
    """
    if steps and duration:
        raise click.UsageError("give -d or --steps, not both; --timeout limits the wait for a step")
    if timeout and not steps:
        raise click.UsageError("--timeout goes with --steps")
    path = check_output(default_output() if output is None else output)
    request = Request(
        _select(pids, job, role),
        options.with_defaults(given),
        path,
        None if steps else duration or _DEFAULT_DURATION_NS,
        StepPlan(steps) if steps else None,
        timeout or STEP_TIMEOUT_NS,
    )
    home = _home.locate()
    try:
        with _interruptions() as is_interrupted, terminal.progress_bar() as show:
            capture, observed = take_capture(
                home, request, is_interrupted, lambda progress: show(*_describe(request, progress))
            )
    except NoMatchError as found:
        _explain_no_match(home, request.selection, found, as_json)
        sys.exit(1)
    result = summary.export(capture, observed, path, per_process)
    if is_interrupted():
        result.notes.append("the capture was ended early by a signal")
    summary.show(result, as_json, sys.stdout)
    sys.exit(summary.exit_code(result))


def _select(pids: tuple[int, ...], job: str, role: str) -> Selection:
    # A root that has ended can still have descendants, which remember it.
    roots = tuple((pid, found.start_ns if (found := _procfs.stat(pid)) else 0) for pid in pids)
    return Selection(roots, job, role, namespace=_procfs.pid_namespace())


@contextlib.contextmanager
def _interruptions() -> Iterator[Callable[[], bool]]:
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        numbers.append(signal.SIGHUP)
    before = {n: signal.signal(n, lambda number, frame: received.append(number)) for n in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _describe(request: Request, progress: Progress) -> tuple[str, float]:
    for module in ("rich.console", "rich.table"):  # now, rather than between the window and the result
        importlib.import_module(module)
    capture = progress.capture
    if whole := request.duration_ns:
        done = core.now_ns() - capture.start_ns
        label = f"{format_duration(done)} of {format_duration(whole)}"
    else:
        done, whole = progress.steps, capture.steps
        label = f"{done} of {whole} steps"
    amounts = f"{progress.processes} processes, {format_size(capture.used_bytes())}"
    return f"{label}, {amounts} (Ctrl-C to end)", done / whole


def _explain_no_match(home: str, selection: Selection, found: NoMatchError, as_json: bool) -> None:
    sightings = found.sightings
    pids = [pid for pid, _ in selection.roots]
    words = [word for pid in pids for word in ("--pid", str(pid))]
    words += [
        *(("--job", selection.job) if selection.job else ()),
        *(("--role", selection.role) if selection.role else ()),
    ]
    if found.workers and words:
        filters = terminal.printable(shlex.join(words))
        message = advice.all_excluded(filters, found.workers, [s for s in sightings if s.pid in pids])
    else:
        message = advice.no_workers(home, sightings, pids)
    message += "".join(f"\nThere is no process {pid}." for pid in pids if not _procfs.stat(pid))
    terminal.say(message)
    if as_json:
        summary.show(Result([], [], 0, [message]), as_json, sys.stdout)
