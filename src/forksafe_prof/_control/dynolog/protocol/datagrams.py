"""Kineto's datagrams and addresses. Numbers are in the host's byte order."""

import contextlib
import errno
import os
import socket
import stat
import struct
from collections.abc import Iterator
from typing import NamedTuple

from forksafe_prof._base.errors import FormatError, FsprofError, describe

DAEMON = "dynolog"
POLL, CONTEXT = b"req", b"ctxt"
WANTS_TRACE = 2  # a bit of a poll's mask; it is clear while the process traces

_HEADER = struct.Struct("=Q32s")
_POLL = struct.Struct("=iiq")  # mask, count of pids, job; the pids follow
_CONTEXT = struct.Struct("=iiq")  # GPU, pid, job
_CREDENTIALS = struct.Struct("=iII")
_MAX_BYTES = 128 * 1024
_BURST = 64  # datagrams read in one go, so that a flood cannot starve the daemon's other sockets


class Poll(NamedTuple):
    mask: int
    job: int
    pids: tuple[int, ...]  # its own, then its ancestors'


class GpuContext(NamedTuple):
    gpu: int
    job: int


class Received(NamedTuple):
    data: bytes
    sender: bytes  # its address; empty if it has none
    pid: int  # from the kernel, like the uid; 0 if it is outside our pid namespace
    uid: int


def pack(kind: bytes, payload: bytes) -> bytes:
    return _HEADER.pack(len(payload), kind) + payload


def pack_poll(poll: Poll) -> bytes:
    count = len(poll.pids)
    return pack(POLL, _POLL.pack(poll.mask, count, poll.job) + struct.pack(f"={count}i", *poll.pids))


def unpack(data: bytes) -> tuple[bytes, bytes]:
    if len(data) < _HEADER.size:
        raise FormatError("it is shorter than a header")
    size, name = _HEADER.unpack_from(data)
    if size != len(data) - _HEADER.size:
        raise FormatError("its length is not what its header says")
    for kind in (POLL, CONTEXT):
        if name.startswith(kind):
            return kind, data[_HEADER.size :]
    raise FormatError("its type is unknown")


def unpack_request(data: bytes) -> Poll | GpuContext:
    kind, payload = unpack(data)
    if len(payload) < _POLL.size:
        raise FormatError("it is too short for its type")
    if kind == CONTEXT:
        gpu, _, job = _CONTEXT.unpack_from(payload)
        return GpuContext(gpu, job)
    mask, count, job = _POLL.unpack_from(payload)
    if not 0 < count <= (len(payload) - _POLL.size) // 4:
        raise FormatError("it does not hold the pids that it counts")
    return Poll(mask, job, struct.unpack_from(f"={count}i", payload, _POLL.size))


def address(name: str) -> bytes:
    """A socket's address. The folder is not normalised: Kineto aborts if a reply's is spelt differently."""
    folder = os.environ.get("KINETO_IPC_SOCKET_DIR")
    return os.fsencode(f"{folder}/{name}" if folder else f"\0{name}\0")


def show(where: bytes) -> str:
    text = os.fsdecode(where)
    return "the abstract socket @" + text.strip("\0") if text.startswith("\0") else f"the socket {text}"


def own_address() -> bytes:
    return address(f"fsprof-{os.urandom(6).hex()}")


@contextlib.contextmanager
def bound(where: bytes) -> Iterator[socket.socket]:
    """A socket that never blocks, and is told who sent each datagram."""
    is_file = not where.startswith(b"\0")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as endpoint:
        endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        try:
            if is_file and _is_stale(where):
                os.unlink(where)
            endpoint.bind(where)
            created = os.lstat(where) if is_file else None
        except OSError as error:
            hint = "; if Dynolog has it, use --dynolog-upstream" if error.errno == errno.EADDRINUSE else ""
            raise FsprofError(f"cannot listen on {show(where)}: {describe(error)}{hint}") from None
        try:
            yield endpoint
        finally:
            with contextlib.suppress(OSError):
                if created and os.path.samestat(created, os.lstat(where)):
                    os.unlink(where)


def _is_stale(path: bytes) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(path) == errno.ECONNREFUSED and stat.S_ISSOCK(os.lstat(path).st_mode)


def receive(endpoint: socket.socket) -> Iterator[Received]:
    """The datagrams that are waiting.

    The buffer has room for credentials only, so the kernel drops any descriptors that a sender passes.
    """
    for _ in range(_BURST):
        try:
            data, extras, _, sender = endpoint.recvmsg(_MAX_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size))
        except OSError:
            return
        for _, kind, value in extras:
            if kind == socket.SCM_CREDENTIALS:
                pid, uid, _ = _CREDENTIALS.unpack(value)
                yield Received(data, os.fsencode(sender or b""), pid, uid)
