"""`fsprof trace` with a Kineto config or a --dynolog daemon: one capture of workers and Kineto clients."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from forksafe_prof._control.daemon.remote import Daemon, listening_pid
from forksafe_prof._control.dynolog.capture import listing
from forksafe_prof._control.dynolog.capture.orders import ClientResult, ordering
from forksafe_prof._control.dynolog.capture.staging import staging
from forksafe_prof._control.dynolog.protocol import translation
from forksafe_prof._control.dynolog.protocol.config import Config
from forksafe_prof._control.local.capturing import CaptureProgress, NoMatchError, Request, take_capture
from forksafe_prof._export.results import Result
from forksafe_prof._spool.capture import Capture
from forksafe_prof._spool.observed import Observed


class CaptureWithKineto:
    """Call `take`, export what it returns, and pass the result to `complete`."""

    def __init__(
        self, directory: str, request: Request, config: Config | None, say: Callable[[str], None]
    ) -> None:
        self._directory = directory
        self._request = _with_start(request, config) if config else request
        self._config = config
        self._say = say
        self._client_results: list[ClientResult] = []
        self._wall_ns = 0
        self._staging = contextlib.ExitStack()

    def take(
        self, is_cancelled: Callable[[], bool], on_progress: Callable[[CaptureProgress], None]
    ) -> tuple[Capture, Observed] | None:
        """As `take_capture`; but None if only clients matched."""
        if not (clients := self._selected_clients()):
            return take_capture(self._directory, self._request, is_cancelled, on_progress, self._say)
        self._say(f"waiting for Kineto in {len(clients)} of the processes; it polls about every 5 s")
        settings, taken = translation.for_kineto(self._config) if self._config else {}, None
        with Daemon(self._directory) as daemon, contextlib.ExitStack() as undo:
            folder = undo.enter_context(staging(self._directory))
            with ordering(daemon, clients, self._request, settings, folder) as order:
                with contextlib.suppress(NoMatchError):
                    taken = take_capture(self._directory, order.request, is_cancelled, on_progress, self._say)
                self._client_results, self._wall_ns = order.wait(is_cancelled), order.wall_ns
            self._staging = undo.pop_all()
        return taken

    def complete(self, result: Result, has_workers: bool) -> None:
        """Adds the clients' traces, and notes on the config, to the workers' result and its files."""
        if self._config:
            result.notes += translation.notes(self._config, for_workers=has_workers)
        with self._staging:
            if self._client_results:
                # Slow to import, so it is put off until the capture is over.
                from forksafe_prof._control.dynolog.capture.merging import merge

                merge(
                    result,
                    self._client_results,
                    self._request.output,
                    self._request.per_process,
                    self._wall_ns,
                )

    def _selected_clients(self) -> list[listing.KinetoClient]:
        if listening_pid(self._directory) is None:
            return []
        with Daemon(self._directory) as daemon:
            found = listing.unarmed_clients(daemon, self._directory)
        return [client for client in found if client.is_selected_by(self._request.selection)]


def _with_start(request: Request, config: Config) -> Request:
    """Takes the start time or first step from the config. No flag can set those."""
    if request.steps and (plan := translation.steps(config)):
        plan.count = request.steps.count
        return replace(request, steps=plan)
    return replace(request, start_ns=translation.start_ns(config))
