"""Decides which capture this worker records: at most one, and the first that selects it."""

from __future__ import annotations

import errno

from forksafe_prof._base import diagnostics
from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._spool import layout
from forksafe_prof._spool.capture import Capture, announced, spool_path
from forksafe_prof._worker.recording import Recording

TYPE_CHECKING = False
if TYPE_CHECKING:
    from forksafe_prof._base.config_file import ConfigFile
    from forksafe_prof._worker.fork.threads import Threads
    from forksafe_prof._worker.identity import Identity


class Captures:
    """Used under the worker's lock. A child makes a new one with `for_child`."""

    def __init__(self, home: str, identity: Identity, config: ConfigFile, threads: Threads) -> None:
        self._home = home
        self._identity = identity
        self._config = config
        self._threads = threads
        self._known: dict[str, Capture | None] = {}  # None for one that has ended or cannot be read
        self._verdicts: dict[str, tuple[str, str]] = {}  # outcome and reason, for each that selects us
        self.recording: Recording | None = None
        self.must_look_again = False  # the last look failed in a way that may pass

    def for_child(self, identity: Identity) -> Captures:
        """The child inherits the mapped control files, so it joins a capture without asking the daemon."""
        child = Captures(self._home, identity, self._config, self._threads)
        child._known = self._known.copy()
        if recording := self.recording:
            recording.abandon()
            capture = recording.capture
            if not capture.has_ended() and identity.is_selected_by(capture.selection):
                child.recording = Recording(capture, identity, recording.settings, self._threads)
                child._verdicts[capture.id] = ("traced", "")
        return child

    def look(self) -> None:
        """Reads FSPROF_DIR, which the caller has checked, and acts on what is there."""
        self.must_look_again = False
        try:
            ids = announced(self._home)
        except OSError as error:
            ids = list(self._known)
            self.must_look_again = not isinstance(error, FileNotFoundError)
        if self.recording:
            ids.append(self.recording.capture.id)
        self._known = {key: value for key, value in self._known.items() if key in ids}
        self._verdicts = {key: value for key, value in self._verdicts.items() if key in ids}
        for capture_id in ids:
            if capture_id not in self._known:
                self._open(capture_id)
        self.reconsider()

    def _open(self, capture_id: str) -> None:
        try:
            self._known[capture_id] = Capture(spool_path(self._home, capture_id))
            self._verdicts.pop(capture_id, None)
        except FileNotFoundError:
            self._known[capture_id] = None
        except (OSError, FsprofError) as error:
            reason = f"it cannot read the capture: {describe(error)}"
            self._verdicts[capture_id] = ("failed", reason)
            diagnostics.report("capture", reason)
            if isinstance(error, OSError):
                self.must_look_again = True
            else:
                self._known[capture_id] = None

    def reconsider(self) -> None:
        """Acts on what may have changed since the last look: the time, the owner's life, our role."""
        if self.recording and (self.recording.is_finished or self._is_over(self.recording.capture)):
            self.leave("end")
        if self.recording:
            if self.recording.has_begun:
                self.recording.refresh()
            else:
                self.recording.begin()
        for capture_id, capture in self._known.copy().items():
            if not capture or capture_id in self._verdicts:
                continue
            if self._is_over(capture):
                self._known[capture_id] = None
            elif self._identity.is_selected_by(capture.selection):
                self._verdicts[capture_id] = self._join(capture)

    def _is_over(self, capture: Capture) -> bool:
        if not capture.has_ended() and capture.is_orphaned(self._identity.namespace):
            capture.control.stop(layout.STOP_ORPHANED)
        return capture.has_ended()

    def _join(self, capture: Capture) -> tuple[str, str]:
        me = self._identity
        if self.recording:
            capture.control.report(me.pid, me.ppid, me.birth_ns, layout.CAUSE_BUSY)
            return "busy", f"it is recording capture {self.recording.capture.id}"
        try:
            settings = self._config.settings.updated(capture.options)
        except FsprofError as error:
            capture.control.report(me.pid, me.ppid, me.birth_ns, errno.EPROTO)
            return "failed", f"its forksafe-prof cannot do what was asked: {error}"
        self.recording = Recording(capture, me, settings, self._threads)
        self.recording.begin()
        return "traced", ""

    def leave(self, why: str) -> None:
        recording, self.recording = self.recording, None
        if recording:
            self._known[recording.capture.id] = None
            recording.end(why)

    def is_quiet(self) -> bool:
        """No capture is under way, so none can come to select this worker."""
        return not (self.recording or self.must_look_again or any(self._known.values()))

    def verdict(self, capture_id: str) -> tuple[str, str]:
        """An empty outcome means that the capture does not select this worker."""
        return self._verdicts.get(capture_id, ("", ""))
