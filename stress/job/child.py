"""A child's life: numbered spans, and then one of the ways to end."""

import faulthandler
import gc
import os
import signal
import sys
import time
from collections import namedtuple

from stress import libc
from stress.job import ledger

# `draw` is a seeded number for the small choices that the child makes itself.
ChildOrder = namedtuple("ChildOrder", "key end draw")

EXIT_STATUS = {
    "return": 0,
    "sys.exit": 7,
    "exception": 1,
    "os._exit": 9,
    "SIGKILL": -signal.SIGKILL,
    "segfault": -signal.SIGSEGV,
    "exec": 0,
    "daemon": 0,
}
UNWINDING = ("return", "sys.exit", "exception")
DAEMON_STATUS = 11
_DESCRIPTORS_TOUCHED = 12


class Returned(BaseException):
    """Carries a forked child up its parent's stack, to return from the main function."""


def live(order: ChildOrder) -> None:
    """Returns only if the order's end is "return"."""
    spans = ledger.Numbered(order.key)
    spans.write(2)
    _linger(order, one_in=50)
    if order.end == "return":
        return
    if order.end == "sys.exit":
        sys.exit(EXIT_STATUS[order.end])
    if order.end == "exception":
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # this traceback is expected
        raise RuntimeError("the planned end")
    _still_open = spans.leave_open()
    if order.end == "SIGKILL":
        libc.sigkill_after(20 + order.draw % 200)
        while True:
            spans.write(4)
    if order.end == "segfault":
        faulthandler.disable()
        libc.segfault()
    if order.end == "exec":
        os.execv("/bin/true", ["true"])
    if order.end == "daemon":
        _daemonise(order)
    os._exit(EXIT_STATUS[order.end])


def _linger(order: ChildOrder, one_in: int) -> None:
    """A few stay long enough to connect and be sampled, so that ends hit those states too."""
    if order.draw % one_in == 0:
        time.sleep(order.draw // one_in % 40 / 1000)
        ledger.Numbered(f"{order.key}/late{one_in}").write(1)


def fork() -> int:
    pid = os.fork()
    if pid:
        ledger.write(("fork",))
    return pid


def reap(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def restore_stderr() -> None:
    fd = os.open(ledger.path("stderr"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    if fd != 2:
        os.dup2(fd, 2)
        os.close(fd)


def _daemonise(order: ChildOrder) -> None:
    if middle := fork():
        os._exit(reap(middle))
    os.setsid()
    if daemon := fork():
        os.symlink(str(daemon), ledger.path(f"daemon-{order.key}"))  # for whoever adopts it
        os._exit(0)
    _linger(order, one_in=7)
    gc.disable()  # or an inherited Connection's finalizer would close one of the pipes below
    os.closerange(0, 4096)
    for _ in range(3):
        os.open(os.devnull, os.O_RDWR)
    restore_stderr()
    # Its own pipes now have the numbers that the profiler's descriptors had.
    pipes = [os.pipe2(os.O_NONBLOCK) for _ in range(8)]
    for _, writer in pipes:
        os.write(writer, b"mine")
    ledger.Numbered(f"{order.key}/daemon").write(2)
    _linger(order, one_in=14)
    try:
        intact = all(os.write(w, b"!") and os.read(r, 64) == b"mine!" for r, w in pipes)
    except OSError:
        intact = False
    os._exit(DAEMON_STATUS if intact else _DESCRIPTORS_TOUCHED)


def _arm_by_hand(draw: int) -> None:
    if draw % 4:
        import forksafe_prof.auto
    else:
        import threading

        import forksafe_prof

        barrier = threading.Barrier(16)
        threads = [
            threading.Thread(target=lambda: (barrier.wait(), forksafe_prof.start())) for _ in range(16)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    time.sleep(draw // 4 % 8 / 2000)  # so that exits fall before, in and after the daemon's handshake


if __name__ == "__main__":
    given = ChildOrder(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    if "FSPROF" not in os.environ:
        _arm_by_hand(given.draw)
    live(given)
