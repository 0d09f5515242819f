"""Named text fields as bytes: the body of messages, control files and notes.

JSON would cost every worker the import of `json` and `re`.
"""

from __future__ import annotations

from forksafe_prof._base.errors import FormatError

Fields = dict[str, str]


def pack_fields(fields: Fields) -> bytes:
    parts = [len(fields).to_bytes(4, "little")]
    for pair in fields.items():
        for text in pair:
            data = text.encode("utf-8", "surrogatepass")
            parts += (len(data).to_bytes(4, "little"), data)
    return b"".join(parts)


def unpack_fields(data: bytes) -> Fields:
    """Bytes after the last field are padding."""
    count, offset = _length_at(data, 0)
    texts = []
    for _ in range(2 * count):
        size, offset = _length_at(data, offset)
        if offset + size > len(data):
            raise FormatError("a field is cut short")
        try:
            texts.append(data[offset : offset + size].decode("utf-8", "surrogatepass"))
        except UnicodeDecodeError:
            raise FormatError("a field is not UTF-8") from None
        offset += size
    return dict(zip(texts[::2], texts[1::2], strict=True))


def _length_at(data: bytes, offset: int) -> tuple[int, int]:
    if offset + 4 > len(data):
        raise FormatError("the fields are cut short")
    return int.from_bytes(data[offset : offset + 4], "little"), offset + 4
