"""As much of ZMTP 3.0 as a DEALER with no security mechanism needs. It does no I/O.

libzmq itself stays out of workers: its threads and descriptors abort programs that close descriptors.
"""

from __future__ import annotations

from forksafe_prof._base.errors import FormatError
from forksafe_prof._spool.messages import MAX_BYTES

_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING_BYTES = 64
_NULL_MECHANISM = b"NULL".ljust(20, b"\0")


def frame(body: bytes, flags: int = 0) -> bytes:
    if len(body) < 256:
        return bytes((flags, len(body))) + body
    return bytes((flags | _LONG,)) + len(body).to_bytes(8, "big") + body


_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00" + _NULL_MECHANISM).ljust(_GREETING_BYTES, b"\0")
OPENING = _GREETING + frame(b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER", _COMMAND)


class Parser:
    """The server's byte stream. After a FormatError the connection is of no more use."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._greeted = False
        self.ready = False  # the server discards messages from a client that leaves before this

    def feed(self, data: bytes) -> list[bytes]:
        self._buffer += data
        messages: list[bytes] = []
        if not self._greeted and not self._take_greeting():
            return messages
        while taken := self._take_frame():
            flags, body = taken
            if flags & _COMMAND:
                if body.startswith(b"\x05ERROR"):
                    raise FormatError("the server refused the handshake")
                self.ready = self.ready or body.startswith(b"\x05READY")
            elif flags & _MORE or not self.ready:
                raise FormatError("a message came in parts, or before the handshake")
            else:
                messages.append(body)
        return messages

    def _take_greeting(self) -> bool:
        buffer = self._buffer
        whole = len(buffer) >= _GREETING_BYTES
        if bytes(buffer[:1]) not in (b"", b"\xff") or (
            whole and (not buffer[9] & 1 or buffer[10] < 3 or buffer[12:32] != _NULL_MECHANISM)
        ):
            raise FormatError("the server does not speak ZMTP 3")
        if whole:
            del buffer[:_GREETING_BYTES]
            self._greeted = True
        return whole

    def _take_frame(self) -> tuple[int, bytes] | None:
        buffer = self._buffer
        if not buffer:
            return None
        flags = buffer[0]
        start = 9 if flags & _LONG else 2
        if len(buffer) < start:
            return None
        size = int.from_bytes(buffer[1:start], "big")
        if flags > _MORE | _LONG | _COMMAND or size > MAX_BYTES:
            raise FormatError(f"a frame has flags {flags:#x} and {size} bytes")
        if len(buffer) < start + size:
            return None
        body = bytes(buffer[start : start + size])
        del buffer[: start + size]
        return flags, body
