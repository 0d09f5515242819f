"""Opens and closes a worker's flight recorder, as the settings say. The sampler thread feeds it."""

from __future__ import annotations

import errno
import os

# Imported by name, so that our threads never call a mock that the program's tests put in its place.
from os import stat

from forksafe_prof._base import diagnostics, fsprof_dir
from forksafe_prof._base.clocks import wall_less_monotonic_ns
from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.fields import Fields, pack_fields
from forksafe_prof._base.settings import OPTIONS, Settings
from forksafe_prof._base.units import MS_NS, NEVER_NS, SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._spool import disk, layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from forksafe_prof._base.config_file import ConfigFile
    from forksafe_prof._worker.identity import Identity

_INDEX_BYTES = 8192
_RETRY_NS = 500 * MS_NS
_HOST = os.uname().nodename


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
        self._window_ns = self._fed_ns = 0
        self.due_ns = NEVER_NS  # when to try again for a ring

    def for_child(self, identity: Identity) -> Flight:
        """It gets its ring in `reconsider`, so a child on its way to exec takes none."""
        return Flight(self._home, identity, self._config, self._given_ns)

    @property
    def seconds(self) -> float:
        return self._window_ns / SECOND_NS if self._ring else 0

    def _wanted_ns(self) -> int:
        return self._config.settings.flight_ns if self._given_ns is None else self._given_ns

    def reconsider(self, current: Fields) -> None:
        """Follows the settings, replaces a ring that somebody has deleted, and notes a new role."""
        wanted_ns = self._wanted_ns()
        self._window_ns = wanted_ns or self._window_ns
        if self._ring and (not wanted_ns or (self._ring.is_lost() and _root() == _FIRST_ROOT)):
            self.close("off")
        if not wanted_ns and self.due_ns != NEVER_NS:
            diagnostics.resolve("flight")
        current = current | {"flight_ns": str(self._window_ns)}
        if wanted_ns and not self._ring:
            self._noted = current
            self._open()
        self.due_ns = core.now_ns() + _RETRY_NS if wanted_ns and not self._ring else NEVER_NS
        if not self._ring:
            core.call_work_by(self.due_ns)
            return
        if current != self._noted:
            self._note(self._ring, current)
        if self._fed_ns != self._window_ns:
            self._feed(self._ring)

    def _feed(self, ring: core.Ring) -> None:
        self._fed_ns = self._window_ns
        try:
            core.sample_into_ring(ring, self._window_ns)
        except OSError as error:
            diagnostics.report("thread-start", f"cannot start a thread: {describe(error)}")

    def _open(self) -> None:
        me, size = self._identity, self._config.settings.flight_bytes
        slots = (size - _INDEX_BYTES) // (core.RING_BYTES + 64)
        place = disk.ring_place(me.namespace, me.fixed["boot"])
        origin = (me.ppid, me.birth_ns, me.namespace)
        try:
            if not fsprof_dir.inspect(self._home):
                if _root() != _FIRST_ROOT:
                    raise FsprofError(f"FSPROF_DIR {self._home} does not exist under this process's new root")
                fsprof_dir.prepare(self._home)
            folder = os.fsencode(f"{self._home}/{layout.RING_POOL}")
            self._ring = core.Ring(folder, slots, place, *origin, self._facts())
            diagnostics.resolve("flight")
        except (OSError, FsprofError) as error:
            reason = describe(error)
            if isinstance(error, OSError) and error.errno == errno.EBUSY:
                reason = f"live workers have all {slots} rings; raise flight_size"
            elif isinstance(error, OSError) and error.errno == errno.ENOSPC:
                reason = disk.NEARLY_FULL
            diagnostics.report("flight", f"the flight recorder is not running: {reason}")

    def _facts(self) -> bytes:
        clock = {"host": _HOST, "wall_ns": str(wall_less_monotonic_ns())}
        return pack_fields(self._identity.fixed | clock | self._noted)

    def _note(self, ring: core.Ring, fields: Fields) -> None:
        self._noted = fields
        ring.set_facts(self._facts())
        ring.note(layout.PROCESS, pack_fields(fields))

    def note_fork(self, began_ns: int, overran: bool) -> None:
        if ring := self._ring:
            ring.note(layout.FORK, layout.FORK_BODY.pack(began_ns, overran))

    def note_leaving(self, why: str) -> None:
        if self._ring:
            self._note(self._ring, self._noted | self._identity.current() | {"left": why})

    def close(self, why: str) -> None:
        self.note_leaving(why)
        ring, self._ring, self._fed_ns = self._ring, None, 0
        if ring:
            ring.close()
            core.sample_into_ring(ring, 0)


def window_from_environment() -> int | None:
    value = os.environ.get(OPTIONS["flight"].variable)
    try:
        return Settings().updated({"flight": value}).flight_ns if value else None
    except FsprofError as error:
        diagnostics.report("flight", f"FSPROF_FLIGHT is ignored: {str(error).partition(': ')[2]}")
        return None
