"""`trace()`: a capture whose owner is the program itself."""

from __future__ import annotations

import os
import sys

from forksafe_prof._base import diagnostics, procfs
from forksafe_prof._base.errors import FsprofError, UsageError, describe
from forksafe_prof._base.interruptions import raise_if_interrupted
from forksafe_prof._base.late_imports import late_imports
from forksafe_prof._base.settings import is_switched_off
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._spool import owner
from forksafe_prof._spool.descendants import DescendantScan
from forksafe_prof._spool.keeper import SpoolKeeper
from forksafe_prof._spool.observed import Observed
from forksafe_prof._spool.selection import Selection
from forksafe_prof._worker import checks, lifecycle
from forksafe_prof._worker.integrations.table import INTEGRATIONS
from forksafe_prof._worker.trace_request import TraceRequest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Self

    from forksafe_prof._spool.capture import Capture
    from forksafe_prof._worker.worker import Worker

_JOIN_DEADLINE_NS = SECOND_NS


class trace(TraceRequest):
    """Capture this process and its armed descendants, existing or new, for the length of a `with` block.

    The options are those of `fsprof trace`. One that is left out, or None, comes from the config file or has
    its default. Durations and sizes are numbers of seconds and bytes, or text such as "50us" and "1GB".

    A bad path or option raises at once. Any later failure costs the trace and never the program: it sets
    `error` and prints one line to stderr.
    """

    _process = 0  # the key of the one that is in the block
    _running: tuple[Capture, DescendantScan, Observed] | None = None
    # The version of the file that it wrote, and the text of IPython's cells by the names that they had then.
    _written: tuple[tuple[int, int] | None, dict[str, str]] | None = None

    def __enter__(self) -> Self:
        if self._process:
            raise UsageError("this trace() is already running")
        self._process = core.process_key()
        self.processes, self.error, self._written = [], None, None
        try:
            lifecycle.arm_for(self)
            self._try_to_begin()
        except BaseException:
            self._discard()
            self.__exit__()
            raise
        return self

    def _try_to_begin(self) -> None:
        handled = sys.exception()
        try:
            if worker := lifecycle.current_worker():
                self._begin(worker)
            elif checks.ARMING_FAULT and not is_switched_off():
                self._fail(checks.ARMING_FAULT)
        except (FsprofError, OSError) as error:
            raise_if_interrupted(error, handled)
            self._fail(f"not tracing: {describe(error)}")
            self._discard()

    def _begin(self, worker: Worker) -> None:
        me = worker.identity
        # Select by when the process started, not when it was last armed: it may have older armed children.
        found = procfs.stat(me.pid)
        selection = Selection(roots=((me.pid, found.start_ns if found else 0),), namespace=me.namespace)
        capture = owner.begin(worker.home, selection, worker.config.values | self._options, self.path)
        descendants, observed = DescendantScan(worker.home, capture, python_only=False), Observed()
        observed.resources = "they are read from outside the job: use fsprof run or fsprof trace"
        self._running = (capture, descendants, observed)
        worker.keepers.append(SpoolKeeper(capture))
        # Existing workers look for captures only now and then. Wait for them, or a short block misses them.
        deadline_ns, pause = core.now_ns() + _JOIN_DEADLINE_NS, core.FutexEvent()
        while descendants.scan() and core.now_ns() < deadline_ns and not capture.has_ended():
            pause.wait(0, core.now_ns() + 10 * MS_NS)
        observed.ready_ns = core.now_ns()
        lifecycle.look_for_captures()

    def __exit__(self, *exc_info: object) -> None:
        # A child that was forked inside the block passes here too. The capture is its parent's.
        if self._process != core.process_key():
            return
        running, self._running, self._process = self._running, None, 0
        try:
            if running:
                owner.end(running[0])
                lifecycle.look_for_captures()
        finally:
            lifecycle.disarm_for(self)
        if running:
            with late_imports():  # all of it, since the standard library imports more on first use
                self._export(*running)

    def _export(self, capture: Capture, descendants: DescendantScan, observed: Observed) -> None:
        handled = sys.exception()
        try:
            from forksafe_prof._export.export import finish, thin_at_end

            try:
                os.stat(capture.path)
            except FileNotFoundError:  # too near the block's end for its keeper to make it again
                raise FsprofError(f"the spool {capture.path} was deleted during the capture") from None
            descendants.scan()
            observed.processes = descendants.missing()
            observed.note_survivors(capture)
            owner.wait_for_saves(capture)
            thin_at_end(capture)
            result = finish(capture, observed, self.path)
            self.processes = [process.as_data() for process in result.processes]
            if result.spared:
                self._fail(result.why_spared())
            else:
                cells = {name: text for it in INTEGRATIONS for name, text in it.cells().items()}
                self._written = _version_of(self.path), cells
        except Exception as error:
            raise_if_interrupted(error, handled)
            cure = (
                "" if isinstance(error, FsprofError) else "; try `fsprof recover` once the program has ended"
            )
            self._fail(f"no trace was written: {describe(error)}{cure}")

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        if self._running:
            return {"text/plain": f"Still tracing to {self.path}; the report comes once the block has ended"}
        if not self._written:
            return super()._repr_mimebundle_()
        version, cells = self._written
        if version != _version_of(self.path):
            return {"text/plain": f"No report: {self.path} has been replaced or removed since this trace"}
        with late_imports():
            from forksafe_prof._notebook.display import report_bundle
        return report_bundle(self.path, cells)

    def _discard(self) -> None:
        if self._running:
            owner.end(self._running[0])
            owner.remove(self._running[0].path)
            self._running = None

    def _fail(self, message: str) -> None:
        diagnostics.report("trace", message)
        super()._fail(message)


def _version_of(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
