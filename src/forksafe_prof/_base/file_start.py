"""Tells from the start of a file whether it is a trace, and so may be replaced by a new one.

`trace()` asks this while the program's other threads may be forking, so nothing here imports a module.
"""

from __future__ import annotations

import os
import stat
import sys

# Kineto lists every device and process group before the events.
_START_BYTES = 2_000_000
_GZIP = b"\x1f\x8b"
_PFTRACE_MARK = b"fsprof.format"  # the name in the first packet
# White space, byte-order marks and the zeros of UTF-16.
_PADDING = b" \t\r\n\xef\xbb\xbf\xfe\xff\0"


def read_start(path: str, folder: int | None = None) -> bytes:
    """Unpacked if it is gzip and zlib is loaded, as it is in every command and during every export.

    Empty if there is no such file. A symbolic link is not followed.
    """
    try:
        # Without O_NONBLOCK, a named pipe that was put there would block us for ever.
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)
    except FileNotFoundError:
        return b""
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise FileExistsError("it exists and is not a regular file")
        start = os.pread(fd, _START_BYTES, 0)
    finally:
        os.close(fd)
    if start.startswith(_GZIP) and (zlib := sys.modules.get("zlib")):
        try:
            return bytes(zlib.decompressobj(wbits=31).decompress(start, _START_BYTES)) or start
        except zlib.error:
            pass
    return start


def may_be_trace(start: bytes) -> bool:
    """True for an empty file too, and for gzip that cannot be unpacked yet: the export looks again."""
    if not start or (start.startswith(_GZIP) and "zlib" not in sys.modules):
        return True
    if start.startswith(b"\n") and _PFTRACE_MARK in start[:32]:
        return True
    return _has_list_of_events(start.translate(None, _PADDING))


def _has_list_of_events(text: bytes) -> bool:
    """Whether it is a JSON object with a `traceEvents` list of its own. One further inside does not count."""
    before, found, _ = text.partition(b'"traceEvents":[')
    if not found or not text.startswith(b"{"):
        return False
    # With the escapes gone, every second piece between quotes is outside a string.
    outside = b"".join(before.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    return outside.count(b"{") - outside.count(b"}") == 1
