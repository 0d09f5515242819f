"""What passes between a command and its agents: a line of ASCII for each message.

A mark tells a message from a login banner, a launcher's own words, or a terminal's echo. Text survives
launchers that buffer by line or turn LF into CRLF, and raw bytes would not.
"""

import json
from functools import cache
from typing import Any

from forksafe_prof._base.errors import FormatError

PROTOCOL = 1
TO_AGENT = b"@fsprof> "
FROM_AGENT = b"@fsprof< "
_LONGEST_LINE = 64_000_000

Message = dict[str, Any]


@cache
def version() -> str:
    from importlib import metadata  # slow, and most commands reach no other host

    try:
        return metadata.version("forksafe-prof")
    except metadata.PackageNotFoundError:
        return "from a source tree"


def encode(mark: bytes, kind: str, fields: Message) -> bytes:
    return mark + json.dumps({"kind": kind, **fields}).encode() + b"\n"


class Decoder:
    def __init__(self, mark: bytes) -> None:
        self._mark = mark
        self._unread = bytearray()
        self.last_other = ""  # the latest line with no mark; some launchers print errors on stdout

    def feed(self, data: bytes) -> list[Message]:
        self._unread += data
        if len(self._unread) > _LONGEST_LINE:
            raise FormatError(f"it sent a line of over {_LONGEST_LINE // 10**6} MB")
        if b"\n" not in data:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        messages = []
        for line in lines:
            _, mark, text = line.partition(self._mark)
            if mark:
                messages.append(_parse(text))
            elif line.strip():
                self.last_other = line.strip()[:300].decode(errors="replace")
        return messages


def _parse(text: bytearray) -> Message:
    try:
        message = json.loads(text)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict) or not isinstance(message.get("kind"), str):
        raise FormatError("a message was damaged on the way")
    return message
