"""The message envelope. docs/formats.md lists the kinds. Magic and version never move."""

from __future__ import annotations

from forksafe_prof._base.errors import FormatError
from forksafe_prof._base.fields import Fields, pack_fields, unpack_fields

VERSION = 1
MAX_BYTES = 1 << 20  # to the daemon, and to a worker
_MAGIC = b"FSPR"


class VersionError(FormatError):
    def __init__(self, version: int) -> None:
        super().__init__(f"it speaks protocol version {version}, not {VERSION}")
        self.version = version


def encode(kind: str, fields: Fields | None = None) -> bytes:
    return _MAGIC + VERSION.to_bytes(2, "little") + pack_fields({**(fields or {}), "kind": kind})


def decode(data: bytes) -> tuple[str, Fields]:
    if len(data) < 6 or not data.startswith(_MAGIC):
        raise FormatError("not a forksafe_prof message")
    version = int.from_bytes(data[4:6], "little")
    if version != VERSION:
        raise VersionError(version)
    fields = unpack_fields(data[6:])
    return fields.pop("kind", ""), fields
