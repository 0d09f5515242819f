"""A forked process that runs one function, and does not outlive its parent."""

import contextlib
import mmap
import os
import signal
from collections.abc import Callable, Collection

from forksafe_prof._base.errors import describe
from forksafe_prof._cli.running import linux
from forksafe_prof._cli.running.command import CannotRunError

STDERR = 2
_USUAL_DESCRIPTOR_LIMIT = 1024


class Child:
    def __init__(self, work: Callable[[], object], at_parents_death: int = signal.SIGKILL) -> None:
        self.exit_code: int | None = None  # once it is reaped; negative for a signal
        self._error = mmap.mmap(-1, mmap.PAGESIZE)  # shared with the child
        parent, self.pid = os.getpid(), os.fork()
        if self.pid == 0:
            exit_code = 1
            try:
                linux.signal_at_death_of(parent, at_parents_death)
                work()
                exit_code = 0
            except BaseException as error:
                self._error.write(describe(error).encode(errors="backslashreplace")[: len(self._error)])
                exit_code = error.exit_code if isinstance(error, CannotRunError) else 1
            finally:
                os._exit(exit_code)

    @property
    def error(self) -> str:
        """What its function raised, if anything."""
        return self._error[:].rstrip(b"\0").decode(errors="replace")

    def send(self, number: int) -> None:
        if self.exit_code is None:  # afterwards the pid may be a stranger's
            os.kill(self.pid, number)

    def kill(self) -> None:
        if self.exit_code is None:
            os.kill(self.pid, signal.SIGKILL)
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def reserve_standard_descriptors() -> None:
    """If our caller closed 0, 1 or 2, nothing of ours may take its number. An exec closes them again."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        pass
    os.close(descriptor)


def close_descriptors(but: Collection[int | None] = ()) -> None:
    """Whoever is at the other end of a pipe must see it close when the command closes it."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, 1, STDERR}.difference(but):
        os.dup2(null, descriptor)
    try:
        candidates = set(map(int, os.listdir("/proc/self/fd")))
    except OSError:  # a chroot may lack /proc
        candidates = set(range(_USUAL_DESCRIPTOR_LIMIT))
    for descriptor in candidates.difference(but, (0, 1, STDERR)):
        with contextlib.suppress(OSError):
            os.close(descriptor)
