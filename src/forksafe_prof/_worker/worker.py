"""An armed process, and the work of its config thread."""

from __future__ import annotations

# Imported by name, so that our threads never call a mock that the program's tests put in their place.
from os import fsencode
from time import CLOCK_REALTIME, clock_gettime_ns

from forksafe_prof._base import diagnostics, fsprof_dir, procfs
from forksafe_prof._base.fields import Fields
from forksafe_prof._base.units import MS_NS, NEVER_NS, SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._worker.captures import Captures
from forksafe_prof._worker.integrations.table import INTEGRATIONS
from forksafe_prof._worker.ipc.client import Client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from forksafe_prof._base.config_file import ConfigFile
    from forksafe_prof._worker.flight import Flight
    from forksafe_prof._worker.fork.lock import Lock
    from forksafe_prof._worker.fork.protocol import ForkProtocol
    from forksafe_prof._worker.identity import Identity

_TICK_NS = 250 * MS_NS  # how often the config thread checks FSPROF_DIR, the config file and the connection
# A quiet worker runs Python only this often. In between, its thread checks FSPROF_DIR from C, with no GIL.
_QUIET_TICK_NS = SECOND_NS
_SOON_NS = 5 * MS_NS
# A child connects to the daemon only after this long, since many exit, exec or close every descriptor first.
_CHILD_DELAY_NS = 20 * MS_NS
# File times are coarse, so a second change to FSPROF_DIR may leave its time as it was. After a change, read
# the folder at every tick for this long.
_UNSETTLED_NS = 2 * SECOND_NS


class Worker:
    """Everything here is used under `lock`, with the fork guard held shared."""

    flight: Flight | None = None  # only where it is on, or a config file could turn it on

    def __init__(
        self,
        home: str,
        identity: Identity,
        config: ConfigFile,
        protocol: ForkProtocol,
        lock: Lock,
        captures: Captures | None = None,
    ) -> None:
        self.home = home
        self._home_bytes = fsencode(home)
        self.identity = identity
        self.config = config
        self.captures = captures or Captures(home, identity, config, protocol.threads)
        self.client = Client()
        self._protocol = protocol
        self._lock = lock
        self._thread: core.BackgroundThread | None = None
        self._is_closed = False
        self._tick_ns = 0
        self._home_version = (0, 0)  # the inode and change time of FSPROF_DIR; zeros if it is not there
        self._unsettled_until_ns = 0
        self._daemon_may_listen = True
        self._announced_role = ""

    @property
    def is_launched(self) -> bool:
        return self._thread is not None

    def launch(self, in_child: bool) -> None:
        """Joins any capture that is under way, before the program goes on, and starts the config thread."""
        self._protocol.deadline_ns = self.config.settings.fork_deadline_ns
        self._tick_ns = self.identity.birth_ns + (_CHILD_DELAY_NS if in_child else 0)
        self._thread = self._protocol.threads.add("fsprof-config", self._on_due, self._tick_ns)
        try:
            self.look_for_captures()
            if self.flight:
                self.flight.reconsider()
        finally:
            self._protocol.threads.resume()

    def look_for_captures(self) -> None:
        try:
            exists = fsprof_dir.inspect(self.home) is not None
        except fsprof_dir.DirectoryError:
            exists = False  # `problems` says why
        if exists:
            self.captures.look()
        else:
            self.captures.reconsider()

    def for_child(self, identity: Identity) -> Worker:
        """In a forked child: abandons this copy of the parent's worker, and returns the child's own."""
        self._is_closed = True
        self.client.close()
        captures = self.captures.for_child(identity)
        child = Worker(self.home, identity, self.config, self._protocol, self._lock, captures)
        if self.flight:
            child.flight = self.flight.for_child(identity)
        return child

    def close(self) -> None:
        """Signals the threads. The caller joins them, holding nothing."""
        self._is_closed = True
        self.captures.leave("stop")
        if self.flight:
            self.flight.close("stop")
        if self._thread:
            self._protocol.threads.remove(self._thread)
        self.client.close()

    def _on_due(self) -> int:
        assert self._thread
        # We hold the fork guard, so we must not wait for the lock. One of the program's threads has it for
        # a short call, so try again soon.
        if self._is_closed or not self._lock.acquire(0):
            self._thread.watch_fd(-1)
            return NEVER_NS if self._is_closed else core.now_ns() + _SOON_NS
        try:
            return NEVER_NS if self._is_closed else self._work(self._thread)
        finally:
            self._lock.release()

    def _work(self, thread: core.BackgroundThread) -> int:
        """Does all that is due, and returns when to run again."""
        # Answer the daemon before anything that releases the GIL: a busy program is slow to give it back.
        for kind, fields in self.client.receive():
            if kind == "connected":
                self._say_hello()
            elif kind == "look":
                self.captures.look()
                self.client.send("report", self._report(fields))
        flight_ns = self.flight.run_if_due() if self.flight else NEVER_NS
        if core.now_ns() >= self._tick_ns:
            self._tick_ns = core.now_ns() + _TICK_NS
            self._tick()
        elif self.captures.recording:
            self.captures.reconsider()
        thread.watch_fd(self.client.fd)
        due_ns = core.now_ns() + _SOON_NS if self.client.has_backlog else NEVER_NS
        if recording := self.captures.recording:
            due_ns = min(due_ns, recording.capture.control.end_ns())
        tick_ns = self._tick_ns
        if self._is_quiet() and thread.watch_folder(self._home_bytes, *self._home_version, tick_ns, _TICK_NS):
            tick_ns += _QUIET_TICK_NS - _TICK_NS
        return min(due_ns, tick_ns, flight_ns)

    def _is_quiet(self) -> bool:
        """Nothing can need attention soon, unless FSPROF_DIR changes or the daemon sends a message."""
        has_no_daemon = not self.client.is_open and (
            not self._daemon_may_listen or not any(self._home_version)
        )
        return (
            (self.client.is_registered or has_no_daemon)
            and self.captures.is_quiet()
            and core.now_ns() >= self._unsettled_until_ns + _TICK_NS
            and not (self.config.path or core.main_thread_is_lost())
        )

    def _tick(self) -> None:
        """While nothing happens, this costs one stat of FSPROF_DIR and one of the config file."""
        try:
            status = fsprof_dir.inspect(self.home)
        except fsprof_dir.DirectoryError:
            status = None
        version = (status.st_ino, status.st_ctime_ns) if status else (0, 0)
        has_changed, self._home_version = version != self._home_version, version
        if has_changed and abs(clock_gettime_ns(CLOCK_REALTIME) - version[1]) < _UNSETTLED_NS:
            self._unsettled_until_ns = core.now_ns() + _UNSETTLED_NS
        unsettled = has_changed or core.now_ns() < self._unsettled_until_ns
        if status and (unsettled or self.captures.must_look_again):
            self.captures.look()
        else:
            self.captures.reconsider()
        if self.client.is_registered and self.identity.role != self._announced_role:
            self._say_hello()
        elif status and not self.client.is_open and (unsettled or self._daemon_may_listen):
            try:
                self._daemon_may_listen = self.client.connect(fsprof_dir.socket_path(self.home))
            except fsprof_dir.DirectoryError:
                self._daemon_may_listen = False
        self.config.refresh()
        for integration in INTEGRATIONS:
            integration.poll()
        self._protocol.deadline_ns = self.config.settings.fork_deadline_ns
        self._protocol.threads.join_removed(0)
        if core.main_thread_is_lost():
            self._leave_if_alone()

    def _leave_if_alone(self) -> None:
        """A child forked by a thread ends when its last thread does. Ours must not keep it alive."""
        threads = self._protocol.threads
        found = procfs.stat(self.identity.pid)
        if found and found.state == "Z" and found.threads <= 1 + threads.count():
            threads.remove_all()

    def _say_hello(self) -> None:
        fields = self.identity.for_daemon()
        self._announced_role = fields["role"]
        self.client.send("hello", fields)

    def _report(self, request: Fields) -> Fields:
        outcome, reason = self.captures.verdict(request.get("capture", ""))
        report = self.identity.for_daemon() | {
            "round": request.get("round", ""),
            "state": "recording" if self.captures.recording else "armed",
            "outcome": outcome,
            "reason": reason,
            "step": str(core.steps_done()),
        }
        if request.get("ask") == "stacks":
            report |= {"answer.threads": core.describe_threads(), "answer.forks": core.describe_forks()}
        return report | {f"problem.{name}": message for name, message, _ in self.problems()}

    def problems(self) -> list[tuple[str, str, int]]:
        return diagnostics.recent() + ([("config", self.config.error, 1)] if self.config.error else [])
