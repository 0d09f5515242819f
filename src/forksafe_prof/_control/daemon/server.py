"""The daemon's process: its lock, its ROUTER socket and its loop."""

import contextlib
import fcntl
import os
import resource
import signal
from collections.abc import Callable, Iterator
from typing import Protocol

import zmq

from forksafe_prof._base import fsprof_dir
from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.units import MS_NS
from forksafe_prof._control.daemon.service import Peer, Service
from forksafe_prof._native import core
from forksafe_prof._spool import messages

_LONGEST_POLL_MS = 250
_BURST = 100  # messages read in one go, so that a flood cannot starve the extension's sockets


class AlreadyRunning(FsprofError):
    pass


class Extension(Protocol):
    """More sockets for the daemon's loop to serve, such as Dynolog's."""

    def fileno(self) -> int:
        """Readable when `advance` has something to do."""

    def advance(self, now_ns: int) -> int:
        """Does what is due, and returns when to call again."""


def serve(
    directory: str,
    idle_limit_ns: int | None,
    on_ready: Callable[[], None],
    open_extension: Callable[[Service, int, contextlib.ExitStack], Extension] | None = None,
) -> str:
    """Runs the daemon, and returns why it stopped.

    `open_extension` gets the service, the user's own umask, and a stack that unwinds when the daemon stops.
    """
    path = fsprof_dir.socket_path(directory)
    fsprof_dir.prepare(directory)
    umask = os.umask(0o077)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # one descriptor for each worker
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))
    with (
        _only_daemon(directory),
        zmq.Context() as context,
        context.socket(zmq.ROUTER) as router,
        contextlib.ExitStack() as stack,
    ):
        router.setsockopt(zmq.ROUTER_MANDATORY, 1)
        router.setsockopt(zmq.MAXMSGSIZE, messages.MAX_BYTES)
        router.setsockopt(zmq.BACKLOG, 4096)
        router.setsockopt(zmq.HANDSHAKE_IVL, 0)  # no limit: a suspended worker may take any time
        router.setsockopt(zmq.LINGER, 100)
        try:
            router.bind(f"ipc://{path}")
        except zmq.ZMQError as error:
            raise FsprofError(f"cannot listen on {path}: {error}") from None
        inode = _inode(path)
        service = Service(directory, lambda route, data: _send(router, route, data), core.now_ns())
        poller = zmq.Poller()
        poller.register(router, zmq.POLLIN)
        try:
            extension = open_extension(service, umask, stack) if open_extension else None
            if extension:
                poller.register(extension.fileno(), zmq.POLLIN)
            on_ready()
            while not signals:
                if _inode(path) != inode:
                    return f"its socket {path} was removed"
                if idle_limit_ns is not None and core.now_ns() - service.last_used_ns > idle_limit_ns:
                    return "it was unused"
                due_ns = service.advance(core.now_ns())
                if extension:
                    due_ns = min(due_ns, extension.advance(core.now_ns()))
                wait_ms = (due_ns - core.now_ns()) // MS_NS + 1
                if router in dict(poller.poll(min(max(wait_ms, 0), _LONGEST_POLL_MS))):
                    _receive(router, service)
            return "it was asked to"
        finally:
            if _inode(path) == inode:
                os.unlink(path)


def _inode(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # The time too, since a new socket can reuse the inode of one that was removed.
    return status.st_ino, status.st_mtime_ns


@contextlib.contextmanager
def _only_daemon(directory: str) -> Iterator[None]:
    """Holds the lock that allows one daemon in a folder. The kernel frees it however the daemon ends.

    Only its holder may create or remove the socket.
    """
    try:
        fd = os.open(f"{directory}/daemon.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise FsprofError(f"cannot create a file in FSPROF_DIR {directory}: {describe(error)}") from None
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AlreadyRunning(f"a daemon is already running in {directory}") from None
        yield
    finally:
        os.close(fd)


def _send(router: "zmq.Socket[bytes]", route: bytes, data: bytes) -> bool:
    try:
        router.send_multipart([route, data], zmq.NOBLOCK)
    except zmq.Again:
        pass  # its queue is full, so it is connected but not reading
    except zmq.ZMQError:
        return False
    return True


def _receive(router: "zmq.Socket[bytes]", service: Service) -> None:
    for _ in range(_BURST):
        try:
            route, *parts = router.recv_multipart(zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return
        try:
            # libzmq fills this in from SO_PEERCRED: "localhost:uid:gid:pid".
            uid, _, pid = map(int, str(parts[0].get("Peer-Address")).split(":")[1:])
        except (zmq.ZMQError, ValueError):
            continue
        service.handle(Peer(route.bytes, uid, pid), parts[0].bytes if len(parts) == 1 else b"", core.now_ns())
