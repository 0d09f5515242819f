"""An armed process's Python half. The monitor, in _native/monitor, is the other.

The monitor joins captures, samples and talks to the daemon by itself. This half tells it who the process is,
and follows it with the collectors that need Python.
"""

from __future__ import annotations

import errno

# Imported by name, so that we never call a mock that the program's tests put in its place.
from os import fsencode

from forksafe_prof._base import diagnostics
from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.fields import Fields, pack_fields, unpack_fields
from forksafe_prof._base.units import MS_NS, NEVER_NS
from forksafe_prof._native import core
from forksafe_prof._spool import disk, layout
from forksafe_prof._spool.capture import Capture, spool_path
from forksafe_prof._worker import checks
from forksafe_prof._worker.integrations.table import INTEGRATIONS
from forksafe_prof._worker.recording import Recording

TYPE_CHECKING = False
if TYPE_CHECKING:
    from forksafe_prof._base.config_file import ConfigFile
    from forksafe_prof._spool.keeper import SpoolKeeper
    from forksafe_prof._worker.flight import Flight
    from forksafe_prof._worker.identity import Identity
    from forksafe_prof._worker.polls import Polls

# A child connects to the daemon only after this long, since many exit, exec or close every descriptor first.
_CHILD_DELAY_NS = 20 * MS_NS


def _spool_problem(capture: Capture) -> str:
    if capture.stop_reason() == layout.STOP_DISK:
        return f"capture {capture.id} stopped early: {disk.NEARLY_FULL}"
    if capture.control.damage() == layout.DAMAGE_TO_SPOOL:
        return (
            f"files of capture {capture.id} were deleted, and nothing is recorded until they are made again"
        )
    if capture.renewed_ns:
        return f"files of capture {capture.id} were deleted, so what it recorded before then may be missing"
    return ""


class Worker:
    """Everything here is used under the life cycle's lock, with the fork guard held shared."""

    flight: Flight | None = None  # only where it is on, or a config file could turn it on

    def __init__(self, home: str, identity: Identity, config: ConfigFile, polls: Polls) -> None:
        self.home = home
        self.identity = identity
        self.config = config
        self.recording: Recording | None = None
        self.is_launched = False
        # Of this process's trace() blocks, which append without the lock.
        self.keepers: list[SpoolKeeper] = []
        self._polls = polls
        self._last_spool_problem = ""  # of the recording that ended last
        self._described: object = None

    def launch(self, in_child: bool) -> None:
        """Joins any capture that is under way, before the program goes on, and starts the monitor."""
        self.is_launched = True
        try:
            self.reconsider()
        finally:
            try:
                core.start_monitor(self.identity.birth_ns + (_CHILD_DELAY_NS if in_child else 0))
            except OSError as error:
                diagnostics.report("thread-start", reason := f"cannot start a thread: {describe(error)}")
                if self.recording:
                    self.recording.note_lack_of_samples(reason)

    def for_child(self, identity: Identity) -> Worker:
        """In a forked child: abandons this copy of the parent's worker, and returns the child's own."""
        child = Worker(self.home, identity, self.config, self._polls)
        if self.flight:
            child.flight = self.flight.for_child(identity)
        if self.recording:
            self.recording.abandon()
        return child

    def continue_capture(self, parent: Worker) -> None:
        """In a forked child: records its spans from now on, if its parent's capture selects it too."""
        if parent.recording:
            self._describe()
            self._follow(parent.recording)

    def reconsider(self, must_read_home: bool = False) -> None:
        """Acts on what may have changed: our role, the settings, and which capture selects us."""
        self._repair_own_spools()
        current = self._describe()
        core.look_for_captures(must_read_home)
        self._follow()
        if self.recording and self.recording.has_begun:
            self.recording.refresh(current)
        elif self.recording:
            self.recording.begin(current)
        if self.flight:
            self.flight.reconsider(current)
            self._describe()  # the monitor has to know if it got no ring

    def work(self) -> int:
        """What the monitor asks for. Returns when it is next due."""
        self.config.refresh()
        for integration in INTEGRATIONS:
            integration.poll()
        self.reconsider()
        self._note_lack_of_sampler()
        return min(self._polls.run(), self.flight.due_ns if self.flight else NEVER_NS)

    def close(self) -> None:
        self._leave("stop")
        if self.flight:
            self.flight.close("stop")

    def _repair_own_spools(self) -> None:
        for keeper in self.keepers.copy():
            if keeper.capture.has_ended():
                self.keepers.remove(keeper)
            elif keeper.capture.control.damage():  # the monitor has looked
                keeper.check()

    def _describe(self) -> Fields:
        """Tells the monitor what has changed. Returns the part of the identity that can."""
        current, settings, problems = self.identity.current(), self.config.settings, self._own_problems()
        lacks_ring = self.flight is not None and self.flight.due_ns != NEVER_NS
        if (current, settings, problems, lacks_ring) != self._described:
            fields = self.identity.fixed | current | settings.for_monitor()
            named = {f"problem.{name}": message for name, message, _ in problems}
            if lacks_ring:
                named["lacks_ring"] = "1"
            core.describe_worker(pack_fields(fields), pack_fields(named))
            self._described = (current, settings, problems, lacks_ring)
        return current

    def _follow(self, inherited: Recording | None = None) -> None:
        """Makes `recording` that of the capture which the monitor has joined."""
        capture_id, control = core.follow_capture() or ("", None)
        if self.recording and not self.recording.is_of(capture_id, control):
            self._leave("end")
        if self.recording or not control:
            return
        me = self.identity
        try:
            if inherited and inherited.is_of(capture_id, control):
                capture, settings = inherited.capture, inherited.settings
            else:
                capture = Capture(spool_path(self.home, capture_id), control)
                settings = self.config.settings.updated(capture.options)
        except FsprofError as error:
            control.report(me.pid, me.ppid, me.birth_ns, errno.EPROTO)
            reason = f"its forksafe-prof cannot do what was asked: {error}"
            core.leave_capture(fsencode(capture_id), reason.encode("ascii", "backslashreplace"))
        else:
            self.recording = Recording(capture, me, settings, self._polls)

    def _leave(self, why: str) -> None:
        if recording := self.recording:
            self._last_spool_problem = _spool_problem(recording.capture)  # first, since status() has no lock
            self.recording = None
            recording.end(why)
            core.call_work_by(self._polls.run())  # now, so that those which have finished let go of the spool

    def _note_lack_of_sampler(self) -> None:
        if self.recording and (reason := unpack_fields(core.monitor_problems()).get("thread-start")):
            self.recording.note_lack_of_samples(reason)

    def _own_problems(self) -> list[tuple[str, str, int]]:
        config = [("config", self.config.error, 1)] if self.config.error else []
        recording = self.recording
        spool = _spool_problem(recording.capture) if recording else self._last_spool_problem
        return checks.PROBLEMS + diagnostics.recent() + config + ([("spool", spool, 1)] if spool else [])

    def problems(self) -> list[tuple[str, str, int]]:
        monitors = unpack_fields(core.monitor_problems())
        return self._own_problems() + [(name, message, 1) for name, message in monitors.items()]
