"""The Linux calls that `fsprof run` needs and Python lacks."""

import contextlib
import functools
import os
import select
import signal
import struct
from typing import TYPE_CHECKING, NamedTuple

from forksafe_prof._base.units import MS_NS

if TYPE_CHECKING:
    import ctypes

CATCHABLE = frozenset(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
SI_USER, SI_QUEUE, SI_TKILL = 0, -1, -6
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_SIGSET_BYTES = 128
_SIGINFO = struct.Struct("=I4xiI32xQ72x")  # of struct signalfd_siginfo: signo, code, pid and ptr


@functools.cache
def _libc() -> "ctypes.CDLL":
    import ctypes  # not at the top: on a Python that was built without it, the command must still run

    return ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: int | bytes) -> int:
    import ctypes

    # A plain int would be passed as 32 bits, and prctl and sigqueue read a whole word.
    words = [ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_libc(), name)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Signal(NamedTuple):
    number: int
    code: int  # how it was sent: positive if by the kernel
    sender: int  # 0 for the kernel, or for a process outside our pid namespace
    value: int  # what came with it, if `code` is SI_QUEUE

    def send_to(self, pid: int) -> None:
        """Does nothing if that process has gone, or has become another user's."""
        with contextlib.suppress(OSError):
            if self.code == SI_QUEUE:
                _call("sigqueue", pid, self.number, self.value)
            else:
                os.kill(pid, self.number)


class SignalQueue:
    """The signals of this process, which must have blocked them all.

    Not `signal.sigtimedwait`: if the process is stopped until past the timeout, that returns uninitialised
    memory as a signal.
    """

    def __init__(self) -> None:
        everything = b"\xff" * _SIGSET_BYTES
        self.descriptor = _call("signalfd", -1, everything, os.O_CLOEXEC | os.O_NONBLOCK)

    def take(self, timeout_ns: int | None) -> list[Signal]:
        """All that are pending, once there is one or the time is up."""
        wait_readable(self.descriptor, timeout_ns)
        data = b""
        with contextlib.suppress(BlockingIOError):
            while True:
                data += os.read(self.descriptor, 64 * _SIGINFO.size)
        return [
            Signal(number, code, sender if code in (SI_USER, SI_QUEUE, SI_TKILL) else 0, value)
            for number, code, sender, value in _SIGINFO.iter_unpack(data)
        ]


def wait_readable(descriptor: int, timeout_ns: int | None) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(None if timeout_ns is None else max(timeout_ns, 0) / MS_NS))


def signal_at_death_of(parent: int, number: int) -> None:
    """Has the kernel send us this signal when our parent dies. It lasts through an exec."""
    _call("prctl", _PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def set_title(words: list[str]) -> None:
    """Sets the name and command line that `ps` shows, where /proc allows. The line cannot grow."""
    with contextlib.suppress(OSError):
        _call("prctl", _PR_SET_NAME, os.fsencode(words[0]))
        with open("/proc/self/stat", "rb") as file:
            start, end = map(int, file.read().rpartition(b")")[2].split()[45:47])
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            memory.seek(start)
            memory.write(os.fsencode("\0".join(words))[: end - start - 1].ljust(end - start, b"\0"))
