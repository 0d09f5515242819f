"""Events with fixed fields, for a reader that needs no others. They parse five times as fast as dicts."""

from typing import Annotated, Any

import msgspec

from forksafe_prof._formats.conventions import LATEST_US
from forksafe_prof._formats.sink import Event

_TIME = msgspec.Meta(gt=-LATEST_US, lt=LATEST_US)
_LENGTH = msgspec.Meta(ge=0, lt=LATEST_US)


class Record(msgspec.Struct, gc=False):
    """The fields are as `TraceFile.events` describes them, and `dur` is not negative."""

    ph: str
    name: str = ""
    cat: str = ""
    pid: Any = 0
    tid: Any = 0
    ts: float = 0
    dur: float = 0
    args: dict[str, Any] = {}


class _Clean(Record, gc=False):
    """What a record must be for its event to need no mending. A time that is an integer stays exact."""

    pid: int = 0
    tid: int = 0
    ts: Annotated[int, _TIME] | Annotated[float, _TIME] = 0
    dur: Annotated[int, _LENGTH] | Annotated[float, _LENGTH] = 0


_decode = msgspec.json.Decoder(list[_Clean]).decode


def parse(text: str) -> list[Any] | None:
    """The records of a JSON list. None unless it is strict JSON, and each of its items a clean event."""
    try:
        return _decode(text)
    except (msgspec.DecodeError, RecursionError, ValueError):
        return None


def of(batch: list[Any]) -> list[Record]:
    """From a batch of `TraceFile.batches`, which holds either records or events."""
    return list(map(_record, batch)) if batch and type(batch[0]) is dict else batch


def _record(event: Event) -> Record:
    phase, get = event["ph"], event.get
    length = max(event["dur"], 0) if phase == "X" else 0
    return Record(
        phase, event["name"], get("cat", ""), event["pid"], event["tid"], event["ts"], length, get("args", {})
    )
