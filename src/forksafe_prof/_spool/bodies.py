"""Reads the texts and values inside record bodies. Damage raises struct.error or FormatError."""

from struct import Struct

from forksafe_prof._base.errors import FormatError
from forksafe_prof._spool import layout

U32 = Struct("<I")
U64 = Struct("<Q")
SPAN_BEGIN = Struct("<QQII")  # id, task, flags, argument count; then the name, and each key and value
STEP = Struct("<QI")  # number of the step that begins, flags
FRAME = Struct("<II")  # id, first line; then the name and the file
STACK = Struct("<II")  # version 1: id, depth; then the frame ids, outermost first
SAMPLE = Struct("<QQQII")  # version 1: since, until, the thread's CPU time, stack id, frames left out
NODE = Struct("<IIII")  # id, parent, function, line
# since, subject, node, native share, running share, wait, kind of subject, flags, tasks
STATE = Struct("<QQIIHBBHH")
TICK = Struct("<QQ")  # when the threads were looked at, when the next look was due
SAMPLING = Struct("<QQIBBBx")  # since, period, millicores, begins anew, slowed by, lacks; then a fault
TOTAL = Struct("<IBxHQQQ")  # node, wait, flags; wall, CPU and native time
# since, until, period; time in gaps, the longest period that the sampler slowed to, time slowed by each cause
COARSE = Struct("<QQQQQ4Q")
LINK = Struct("<QI")  # task, side; then the key
GC = Struct("<QII")  # began, generation, objects collected

LOST_FUNCTION = "(its name was lost)"

_CONSTANTS = {layout.VALUE_NONE: None, layout.VALUE_FALSE: False, layout.VALUE_TRUE: True}
_NUMBERS = {layout.VALUE_INT: Struct("<q"), layout.VALUE_FLOAT: Struct("<d")}
_TAG = Struct("B")


def text_at(body: bytes, offset: int) -> tuple[str, int]:
    end = offset + 4 + U32.unpack_from(body, offset)[0]
    if end > len(body):
        raise FormatError("a text runs past its record")
    return body[offset + 4 : end].decode("utf-8", "replace"), end


def thread_at(body: bytes) -> tuple[str, bool, int]:
    """Its name; whether that is the kernel's; and how many threads it stands for, or 0 if it is one."""
    name, end = text_at(body, 0)
    return name, any(body[end : end + 1]), int.from_bytes(body[end + 1 : end + 5], "little")


def value_at(body: bytes, offset: int) -> tuple[object, int]:
    (tag,) = _TAG.unpack_from(body, offset)
    if tag == layout.VALUE_TEXT:
        return text_at(body, offset + 1)
    if tag in _NUMBERS:
        return _NUMBERS[tag].unpack_from(body, offset + 1)[0], offset + 9
    if tag in _CONSTANTS:
        return _CONSTANTS[tag], offset + 1
    raise FormatError(f"a value has the unknown tag {tag}")
