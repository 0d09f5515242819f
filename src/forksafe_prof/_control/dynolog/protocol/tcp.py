"""The port that `dyno` connects to: one request and one reply a connection, each after its length."""

import contextlib
import errno
import selectors
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.units import SECOND_NS

_LENGTH = struct.Struct("=i")  # in the host's byte order, not the network's
_MAX_BYTES = 256 * 1024
_MOST_CONNECTIONS = 128
_DEADLINE_NS = 10 * SECOND_NS


def listen(address: str | None, port: int) -> list[socket.socket]:
    """With no address, on both loopback addresses: `dyno` tries only the first that "localhost" names."""
    if address is not None:
        return [_listener(address, port)]
    while True:
        with contextlib.ExitStack() as undo:
            listeners = [undo.enter_context(_listener("127.0.0.1", port))]
            try:
                listeners.append(_listener("::1", listeners[0].getsockname()[1]))
            except _TakenError:
                if port:
                    raise
                continue
            except FsprofError:
                pass  # there is no IPv6 here
            undo.pop_all()
            return listeners


class _TakenError(FsprofError):
    pass


def _listener(address: str, port: int) -> socket.socket:
    try:
        family, _, _, _, where = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(where, family=family, backlog=512, dualstack_ipv6=address == "::")
    except (OSError, ValueError) as error:
        what = f"cannot listen on port {port} of {address}"
        if getattr(error, "errno", 0) == errno.EADDRINUSE:
            advice = "choose another with --dynolog-port; or if Dynolog has it, use --dynolog-upstream"
            raise _TakenError(f"{what}: it is taken; {advice}") from None
        raise FsprofError(f"{what}: {describe(error)}") from None
    listener.setblocking(False)
    return listener


@dataclass
class _Exchange:
    deadline_ns: int
    received: bytearray = field(default_factory=bytearray)
    unsent: bytes = b""


class Connections:
    """Nothing here waits for a client. `answer` returns None to close the connection with no reply."""

    def __init__(
        self,
        selector: selectors.BaseSelector,
        listeners: list[socket.socket],
        answer: Callable[[bytes], bytes | None],
    ) -> None:
        self._selector = selector
        self._answer = answer
        self._open: dict[socket.socket, _Exchange] = {}  # the oldest first
        for listener in listeners:
            selector.register(listener, selectors.EVENT_READ, partial(self._accept, listener))

    def _accept(self, listener: socket.socket, now_ns: int) -> None:
        if len(self._open) >= _MOST_CONNECTIONS:
            self._drop(next(iter(self._open)))
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        connection.setblocking(False)
        self._open[connection] = _Exchange(now_ns + _DEADLINE_NS)
        self._selector.register(connection, selectors.EVENT_READ, partial(self._serve, connection))

    def _serve(self, connection: socket.socket, now_ns: int) -> None:
        if not (exchange := self._open.get(connection)):
            return  # it was dropped earlier in this turn
        try:
            goes_on = (self._write if exchange.unsent else self._read)(connection, exchange)
        except BlockingIOError:
            goes_on = True
        except OSError:
            goes_on = False
        if not goes_on:
            self._drop(connection)

    def _read(self, connection: socket.socket, exchange: _Exchange) -> bool:
        data = connection.recv(_MAX_BYTES)
        exchange.received += data
        if not data or len(exchange.received) < _LENGTH.size:
            return bool(data)
        (size,) = _LENGTH.unpack_from(exchange.received)
        if not 0 <= size <= _MAX_BYTES:
            return False
        if len(exchange.received) < _LENGTH.size + size:
            return True
        if (reply := self._answer(bytes(exchange.received[_LENGTH.size : _LENGTH.size + size]))) is None:
            return False
        exchange.unsent = _LENGTH.pack(len(reply)) + reply
        self._selector.modify(connection, selectors.EVENT_WRITE, partial(self._serve, connection))
        return self._write(connection, exchange)

    def _write(self, connection: socket.socket, exchange: _Exchange) -> bool:
        exchange.unsent = exchange.unsent[connection.send(exchange.unsent, socket.MSG_NOSIGNAL) :]
        return bool(exchange.unsent)

    def _drop(self, connection: socket.socket) -> None:
        del self._open[connection]
        self._selector.unregister(connection)
        connection.close()

    def sweep(self, now_ns: int) -> None:
        for connection, exchange in list(self._open.items()):
            if now_ns >= exchange.deadline_ns:
                self._drop(connection)

    def close(self) -> None:
        for connection in list(self._open):
            self._drop(connection)
