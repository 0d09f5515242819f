"""The flight recorder in a worker. It has no thread: the config thread takes its samples."""

from __future__ import annotations

import errno
import os

# Imported by name, so that our threads never call a mock that the program's tests put in their place.
from os import stat
from struct import Struct
from time import CLOCK_PROCESS_CPUTIME_ID, clock_gettime_ns

from forksafe_prof._base import PACKAGE_FOLDER, diagnostics, fsprof_dir, procfs
from forksafe_prof._base.clocks import wall_less_monotonic_ns
from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.fields import Fields, pack_fields
from forksafe_prof._base.settings import OPTIONS, Settings
from forksafe_prof._base.units import MS_NS, NEVER_NS, SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._spool import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from forksafe_prof._base.config_file import ConfigFile
    from forksafe_prof._worker.identity import Identity

_USAGE = Struct("<QQQQ")  # as a row of a .res file, less the time
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_PERIOD_NS = 100 * MS_NS
_SAMPLES_KEPT = 6000  # a ring holds at least this many, beside the stacks that they refer to
_INDEX_BYTES = 8192
_BOOT = procfs.boot_id()
_CONSTANT_FACTS = {"boot": _BOOT, "host": os.uname().nodename, "package": PACKAGE_FOLDER}


def _root() -> tuple[int, int] | None:
    try:
        status = stat("/")
    except OSError:
        return None
    return status.st_dev, status.st_ino


# After a chroot, FSPROF_DIR only seems to have been deleted. We must not make it again in the new root.
_FIRST_ROOT = _root()


class Flight:
    """Used under the worker's lock, except `note_fork`."""

    def __init__(self, home: str, identity: Identity, config: ConfigFile, given_ns: int | None) -> None:
        self._home = home
        self._identity = identity
        self._config = config
        self._given_ns = given_ns  # the window from FSPROF_FLIGHT, which overrides the config file
        self._ring: core.Ring | None = None
        self._noted: Fields = {}
        self._window_ns = self._due_ns = self._checked_ns = 0

    def for_child(self, identity: Identity) -> Flight:
        """It gets its ring in `reconsider`, so a child on its way to exec takes none."""
        return Flight(self._home, identity, self._config, self._given_ns)

    @property
    def seconds(self) -> float:
        return self._window_ns / SECOND_NS if self._ring else 0

    def _wanted_ns(self) -> int:
        return self._config.settings.flight_ns if self._given_ns is None else self._given_ns

    def run_if_due(self) -> int:
        """Takes a sample, and follows the settings. Returns when to call again."""
        now_ns = core.now_ns()
        if now_ns < self._due_ns:
            return self._due_ns
        period_ns = _PERIOD_NS
        if self._ring:
            # With many threads or a long window, sample less often, so that the ring still covers the window.
            records = core.sample(self._ring) + 1
            period_ns = min(max(period_ns, self._window_ns * records // _SAMPLES_KEPT), SECOND_NS)
            self._note_usage(self._ring)
            self.refresh()
        if now_ns - self._checked_ns >= SECOND_NS // 2:
            self.reconsider()
        if not self._ring:
            return NEVER_NS  # the config thread's tick is often enough
        # Vary the gap by the clock's low digits, or we could keep sampling one phase of a periodic program.
        self._due_ns = now_ns + period_ns // 2 + period_ns * (now_ns % 9973) // 9973
        return self._due_ns

    def reconsider(self) -> None:
        """Opens or closes the ring as the settings say, and replaces one that somebody has deleted."""
        self._checked_ns = now_ns = core.now_ns()
        wanted_ns = self._wanted_ns()
        self._window_ns = wanted_ns or self._window_ns
        # A dead process's ring is reused in order of this time. It grows with our age, so that a crowd of
        # short-lived children cannot push out a worker that ran for a while and was killed.
        keep_for_ns = min(10 * (now_ns - self._identity.birth_ns), self._window_ns)
        if self._ring and not (
            wanted_ns and (self._ring.keep_until(now_ns + keep_for_ns) or _root() != _FIRST_ROOT)
        ):
            self.close("off")
        if wanted_ns and not self._ring:
            self._open()

    def _open(self) -> None:
        me, size = self._identity, self._config.settings.flight_bytes
        slots = (size - _INDEX_BYTES) // (core.RING_BYTES + 64)
        place = (me.namespace ^ int(_BOOT[:8] or "0", 16)) & 0xFFFFFFFF
        origin = (me.ppid, me.birth_ns, me.namespace)
        try:
            if not fsprof_dir.inspect(self._home):
                if _root() != _FIRST_ROOT:
                    raise FsprofError(f"FSPROF_DIR {self._home} does not exist under this process's new root")
                fsprof_dir.prepare(self._home)
            self._noted = self._current()
            folder = os.fsencode(f"{self._home}/{layout.RING_POOL}")
            self._ring = core.Ring(folder, slots, place, *origin, self._facts())
            diagnostics.resolve("flight")
        except (OSError, FsprofError) as error:
            reason = describe(error)
            if isinstance(error, OSError) and error.errno == errno.EBUSY:
                reason = f"live workers have all {slots} rings; raise flight_size"
            diagnostics.report("flight", f"the flight recorder is not running: {reason}")

    def _current(self) -> Fields:
        return self._identity.current() | {"flight_ns": str(self._window_ns)}

    def _facts(self) -> bytes:
        me, wall_ns = self._identity, wall_less_monotonic_ns()
        return pack_fields(
            me.for_daemon() | me.for_spool() | _CONSTANT_FACTS | {"wall_ns": str(wall_ns)} | self._noted
        )

    def refresh(self) -> None:
        if self._ring and (current := self._current()) != self._noted:
            self._note(self._ring, current)

    def _note(self, ring: core.Ring, fields: Fields) -> None:
        self._noted = fields
        ring.set_facts(self._facts())
        ring.note(layout.PROCESS, pack_fields(fields))

    def _note_usage(self, ring: core.Ring) -> None:
        try:
            resident = int(core.read_file("/proc/self/statm", 128).split()[1]) * _PAGE_BYTES
        except OSError:
            return
        try:
            read, written = map(int, core.read_file("/proc/self/io", 256).split()[1:4:2])
        except OSError:  # not every kernel counts them
            read = written = 0
        ring.note(
            layout.USAGE, _USAGE.pack(clock_gettime_ns(CLOCK_PROCESS_CPUTIME_ID), resident, read, written)
        )

    def note_fork(self, began_ns: int, overran: bool) -> None:
        if ring := self._ring:
            ring.note(layout.FORK, layout.FORK_BODY.pack(began_ns, overran))

    def note_leaving(self, why: str) -> None:
        if self._ring:
            self._note(self._ring, self._current() | {"left": why})

    def close(self, why: str) -> None:
        self.note_leaving(why)
        ring, self._ring = self._ring, None
        if ring:
            ring.close()


def window_from_environment() -> int | None:
    value = os.environ.get(OPTIONS["flight"].variable)
    try:
        return Settings().updated({"flight": value}).flight_ns if value else None
    except FsprofError as error:
        diagnostics.report("flight", f"FSPROF_FLIGHT is ignored: {str(error).partition(': ')[2]}")
        return None
