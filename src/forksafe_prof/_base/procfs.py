"""What /proc says about processes, for code that runs in workers and so cannot use psutil."""

from __future__ import annotations

import os

# Bound at import, so that our threads do not call a mock that the program's tests install later.
from os import fsencode

from forksafe_prof._base.clocks import boot_less_monotonic_ns
from forksafe_prof._base.units import NEVER_NS, SECOND_NS
from forksafe_prof._native import core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

TICK_NS = SECOND_NS // os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_FORKED_WITHOUT_EXEC = 0x40  # the kernel's PF_FORKNOEXEC
_MARKER = b"fsprof-armed:"
_MAX_MARKER_BYTES = 249
WITNESS_LABEL = "(witness)"  # in the command line of the processes of `fsprof run` that must not say "fsprof"


class Stat:
    def __init__(self, pid: int, line: bytes) -> None:
        parts = line.rpartition(b")")[2].split()
        self.pid = pid
        self.state = parts[0].decode()
        self.ppid = int(parts[1])
        self.is_forked = bool(int(parts[6]) & _FORKED_WITHOUT_EXEC)
        self.faults = int(parts[7])  # the minor ones, which need no disk
        self.cpu_ns = (int(parts[11]) + int(parts[12])) * TICK_NS
        self.reaped_cpu_ns = (int(parts[13]) + int(parts[14])) * TICK_NS  # of the children it has waited for
        self.threads = int(parts[17])
        self.start_ticks = int(parts[19])
        # In a time namespace, a start before the zero of our boot clock has wrapped round at 64 bits.
        on_boot_clock_ns = (self.start_ticks * TICK_NS + 2**63) % 2**64 - 2**63
        # On our monotonic clock. Rounded down by a tick, so that it is never later than the true start.
        self.start_ns = on_boot_clock_ns - TICK_NS - boot_less_monotonic_ns()

    @property
    def has_ended(self) -> bool:
        return self.state in "ZX" and self.threads <= 1


def stat(pid: int) -> Stat | None:
    """None if there is no such process. Any other failure raises, since it does not show that it has gone."""
    try:
        line = core.read_file(f"/proc/{pid}/stat", 2048)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return Stat(pid, line) if line else None


def resident_bytes(pid: int) -> tuple[int, int]:
    """In all, and of files and shared memory. Both are 0 once it has ended."""
    try:
        pages = core.read_file(f"/proc/{pid}/statm", 256).split()
    except (FileNotFoundError, ProcessLookupError):
        return 0, 0
    return int(pages[1]) * PAGE_BYTES, int(pages[2]) * PAGE_BYTES


def is_alive(pid: int, seen_ns: int) -> bool:
    """Whether the process that had `pid` at `seen_ns` still runs. One that reuses the pid started later."""
    return 0 < pid < 2**31 and core.is_alive(pid, min(seen_ns, NEVER_NS))


def ancestors(pid: int) -> list[int]:
    """Nearest first."""
    chain: list[int] = []
    try:
        while (found := stat(pid)) and found.ppid and found.ppid not in chain:
            pid = found.ppid
            chain.append(pid)
    except OSError:
        pass
    return chain


class ProcessTree:
    """Who is whose child. After the first look it reads only new processes, and those that it is asked for.

    Reading every process of the machine at each look would take a large part of a core from the job.
    """

    def __init__(self) -> None:
        self._parents: dict[tuple[int, int], int] = {}  # by pid and inode, which differs once a pid is reused
        self._children: dict[int, list[int]] = {}

    def look(self) -> None:
        with os.scandir("/proc") as entries:
            keys = [(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()]
        known, living = self._parents, {pid for pid, _ in keys} | {0}
        self._parents, self._children = {}, {}
        for key in keys:
            if (ppid := known.get(key)) not in living:  # it is new, or has had to find another parent
                ppid = found.ppid if (found := stat(key[0])) else None
            if ppid is not None:
                self._parents[key] = ppid
                self._children.setdefault(ppid, []).append(key[0])

    def descendants(self, root: int, but: Collection[int] = ()) -> list[Stat]:
        """Those that still run, less the pids in `but` and all below them. A look gives each only once."""
        family = []
        pids = self._children.pop(root, [])
        for pid in pids:
            if pid not in but and (found := stat(pid)) and not found.has_ended:
                family.append(found)
                pids += self._children.pop(pid, ())
        return family


def pid_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0


def inner_pid(pid: int) -> tuple[int, int] | None:
    """For a process in a pid namespace below ours: the pid that it knows itself by, and that namespace."""
    try:
        pids = (
            core.read_file(f"/proc/{pid}/status", 1 << 20)
            .partition(b"\nNSpid:")[2]
            .partition(b"\n")[0]
            .split()
        )
        namespace = os.stat(f"/proc/{pid}/ns/pid").st_ino
    except OSError:
        return None
    return (int(pids[-1]), namespace) if pids and namespace != pid_namespace() else None


def boot_id() -> str:
    try:
        return core.read_file("/proc/sys/kernel/random/boot_id", 64).decode().strip()
    except OSError:
        return ""


def marker_name(directory: str) -> bytes:
    return (_MARKER + fsencode(directory))[:_MAX_MARKER_BYTES]


def _executable(pid: int) -> str:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return ""


class ProcessInfo:
    """How a process looks from outside: whether it is Python, and the FSPROF_DIR that it is armed with."""

    def __init__(self, pid: int) -> None:
        self.directory: str | None = None
        self.argv: list[str] = []
        # Read the executable before the command line. Otherwise an exec between the two reads would make a
        # Python command line look as if it belonged to a program that is not Python.
        self.is_python = _executable(pid).startswith("python")
        try:
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                self.argv = [os.fsdecode(word) for word in file.read(4096).rstrip(b"\0").split(b"\0")]
            with open(f"/proc/{pid}/maps", "rb") as file:
                maps = file.read()
        except OSError:
            return
        _, marker, rest = maps.partition(b"/memfd:" + _MARKER)
        if marker:
            self.directory = os.fsdecode(rest.partition(b"\n")[0].removesuffix(b" (deleted)"))
        self.is_python = self.is_python or bool(marker) or b"/libpython" in maps

    @property
    def is_fsprof(self) -> bool:
        """Whether it is one of our own commands, daemons or helpers."""
        names = {os.path.basename(word).partition("._")[0] for word in self.argv[:4]}  # or a private module
        return self.directory is None and not names.isdisjoint(("fsprof", "forksafe_prof", WITNESS_LABEL))

    def is_armed_for(self, directory: str) -> bool:
        if self.directory is None:
            return False
        return marker_name(self.directory) == marker_name(directory) or os.path.realpath(
            self.directory
        ) == os.path.realpath(directory)
