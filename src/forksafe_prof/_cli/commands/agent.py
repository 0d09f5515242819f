"""fsprof agent: what a command runs on each other host, to answer `_control/cluster/agent_requests.py`."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace

import click

from forksafe_prof._base import fsprof_dir
from forksafe_prof._base.clocks import wall_less_monotonic_ns
from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._cli import filters, signals, terminal
from forksafe_prof._cli.summary import CaptureSummary
from forksafe_prof._control.cluster import wire
from forksafe_prof._control.cluster.agent_channel import AgentChannel, ChannelClosed
from forksafe_prof._control.cluster.wire import Message
from forksafe_prof._control.daemon.remote import Daemon, ensure_running
from forksafe_prof._control.local.capturing import CaptureProgress, NoMatchError, Request, take_capture
from forksafe_prof._control.local.discovery import wait_for_workers
from forksafe_prof._control.local.listing import list_workers
from forksafe_prof._control.local.snapshot import NoRingError, take_snapshot
from forksafe_prof._control.local.stacks import take_stacks
from forksafe_prof._control.local.stepping import first_steps, watch_pace
from forksafe_prof._export.export import finish, thin_at_end
from forksafe_prof._native import core
from forksafe_prof._spool import owner
from forksafe_prof._spool.capture import Capture, StepPlan
from forksafe_prof._spool.observed import Observed


class _NoMatchOnHost(FsprofError):
    """No process on this host matches. The host is reported as skipped, not as failed."""


@click.command("agent", hidden=True)
def command() -> None:
    """Serve one fsprof command of another host, over stdin and stdout."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    channel = AgentChannel()
    agent = _Agent(channel)
    try:
        agent.serve()
    except (ChannelClosed, KeyboardInterrupt):
        if not agent.was_asked:
            terminal.say("no request came; the launcher must pass on stdin, as `docker exec -i` does")
            sys.exit(1)
    except (FsprofError, OSError) as error:
        outcome = "skipped" if isinstance(error, _NoMatchOnHost) else "failed"
        with contextlib.suppress(ChannelClosed):
            channel.send("failed", outcome=outcome, reason=describe(error), spool=channel.spool)


class _Agent:
    """Each request gets one answer, after any number of reports of progress."""

    _request: Request
    _recording: tuple[Capture, Observed, int]  # the int is the trace's time 0, on this host's clock

    def __init__(self, channel: AgentChannel) -> None:
        self._channel = channel
        self._directory = fsprof_dir.locate()
        self.was_asked = False
        self._is_owner = False  # of a capture, and not of a snapshot

    def serve(self) -> None:
        handlers: dict[str, Callable[[Message], None]] = {
            "clock": lambda message: self._channel.send("clock", now_ns=core.now_ns()),
            "ps": self._list,
            "stacks": self._take_stacks,
            "prepare": self._prepare,
            "pace": self._watch_pace,
            "record": self._record,
            # `_record` has already stopped, on seeing it arrive.
            "stop": lambda message: None,
            "snapshot": self._take_snapshot,
            "export": self._deliver,
            "release": self._release,
        }
        version = {"protocol": wire.PROTOCOL, "version": wire.version()}
        self._channel.send("hello", **version, wall_less_monotonic_ns=wall_less_monotonic_ns())
        while True:
            message = self._channel.receive()
            self.was_asked = True
            if message["kind"] not in handlers:
                raise FsprofError(f"its fsprof does not know the request {message['kind']!r}")
            handlers[message["kind"]](message)

    def _list(self, message: Message) -> None:
        selection = filters.select(**message["filters"])
        try:
            self._channel.send("ps", workers=list_workers(self._directory, selection))
        except NoMatchError as found:
            raise _NoMatchOnHost(filters.why_no_match(self._directory, selection, found)) from None

    def _take_stacks(self, message: Message) -> None:
        selection = filters.select(**message["filters"])
        try:
            self._channel.send(
                "stacks", workers=take_stacks(self._directory, selection, message["timeout_ns"])
            )
        except NoMatchError as found:
            raise _NoMatchOnHost(filters.why_no_match(self._directory, selection, found)) from None

    def _prepare(self, message: Message) -> None:
        self._request = Request(
            filters.select(**message["filters"]),
            message["options"],
            "",
            message["duration_ns"],
            StepPlan(message["steps"]) if message["steps"] else None,
            message["step_timeout_ns"],
        )
        ensure_running(self._directory)
        with Daemon(self._directory) as daemon:
            wait_for_workers(daemon, self._directory)
            began_ns = core.now_ns()
            # Time a second search, now that the workers have found the daemon. The capture will make one like
            # it, and the command must allow for that when it picks the start.
            wait_for_workers(daemon, self._directory)
            self._channel.send("prepared", survey_ns=core.now_ns() - began_ns)

    def _watch_pace(self, message: Message) -> None:
        with Daemon(self._directory) as daemon:
            self._channel.send("pace", pace=watch_pace(daemon, self._request.selection))

    def _record(self, message: Message) -> None:
        channel, plan = self._channel, self._request.steps
        plan = plan and StepPlan(plan.count, message["first_step"])
        request = replace(self._request, start_ns=message["start_ns"], steps=plan)

        def on_progress(progress: CaptureProgress) -> None:
            is_first, channel.spool = not channel.spool, progress.capture.path
            channel.progress(*signals.describe(request, progress), at_once=is_first)

        def is_cancelled() -> bool:
            if not channel.spool:
                channel.progress("waiting for the start", 0)
            return channel.has_message_or_closed() or count_signals() > 0

        try:
            with signals.interruptions() as count_signals:
                capture, observed = take_capture(
                    self._directory, request, is_cancelled, on_progress, channel.tell
                )
        except NoMatchError as found:
            raise _NoMatchOnHost(filters.why_no_match(self._directory, request.selection, found)) from None
        self._is_owner = True
        self._keep(capture, observed, capture.start_ns)
        channel.send(
            "recorded", late_ns=capture.start_ns - request.start_ns, first_steps=first_steps(capture)
        )

    def _take_snapshot(self, message: Message) -> None:
        try:
            taken = take_snapshot(
                self._directory, filters.select(**message["filters"]), "", message["last_ns"]
            )
        except NoRingError as error:
            raise _NoMatchOnHost(str(error)) from None
        capture = taken.capture
        # With no worker alive, the rings may be from before a reboot. Their monotonic times then mean
        # nothing, so the trace's time 0 is worked out from the wall clock.
        zero_ns = capture.start_ns if taken.observed.alive else capture.wall_ns - wall_less_monotonic_ns()
        self._keep(capture, taken.observed, zero_ns)
        self._channel.send("snapshot", vanished=taken.vanished)

    def _keep(self, capture: Capture, observed: Observed, zero_ns: int) -> None:
        """Saves what we observed, so that `fsprof recover` gives a whole trace if we are cut off."""
        observed.save(capture.path)
        self._recording, self._channel.spool = (capture, observed, zero_ns), capture.path
        self._channel.progress("recorded", 1, at_once=True)

    def _on_exporting(self, done: int, total: int) -> None:
        self._channel.progress("exporting", done / total)

    def _deliver(self, message: Message) -> None:
        capture, observed, zero_ns = self._recording
        with contextlib.suppress(FileNotFoundError):  # if the spool was deleted, the export reports that
            owner.wait_for_saves(capture)
        if self._is_owner:
            thin_at_end(capture)
        with tempfile.TemporaryDirectory(
            prefix=owner.outgoing_prefix(capture.path), dir=self._directory
        ) as folder:
            path, per_process = f"{folder}/trace.json.gz", message["per_process"]
            summary = CaptureSummary()
            result = finish(
                capture,
                observed,
                path,
                per_process,
                self._on_exporting,
                keeps_spool=True,
                listener=summary.top_functions,
            )
            paths, sizes = result.files, list(map(os.path.getsize, result.files))
            result.files = [os.path.relpath(path, folder) for path in paths]
            for process in result.processes:
                process.file = process.file and os.path.relpath(process.file, folder)
            tree = terminal.as_tree(result.processes, lambda process: (process.pid, process.ppid))
            data = summary.as_data(result) | {"rows": [summary.row(*item) for item in tree]}
            self._channel.send("exported", summary=data, sizes=sizes, zero_ns=zero_ns)
            for path in paths:
                self._channel.send_file(path)

    def _release(self, message: Message) -> None:
        if self._channel.spool:
            owner.remove(self._channel.spool)
        self._channel.send("released")
