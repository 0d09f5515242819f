"""ZMTP 3.0 as bytes, for tests that play a peer of the daemon or of a worker."""

_LONG, _COMMAND = 2, 4


def frame(body, flags=0):
    if len(body) < 256:
        return bytes((flags, len(body))) + body
    return bytes((flags | _LONG,)) + len(body).to_bytes(8, "big") + body


_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
OPENING = _GREETING + frame(b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER", _COMMAND)


def messages(file):
    """The bodies that a peer sends, less its greeting and commands."""
    file.read(len(_GREETING))
    while flags := file.read(1):
        body = file.read(int.from_bytes(file.read(8 if flags[0] & _LONG else 1), "big"))
        if not flags[0] & _COMMAND:
            yield body
