"""The JSON of `dyno`'s calls, and of Dynolog's replies."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from forksafe_prof._base.errors import FormatError

_VERSION = "0.6.0"  # the release of Dynolog whose protocol this is


class TraceCall(NamedTuple):
    config: str
    job: int
    pids: list[int]
    limit: int


@dataclass
class TraceReply:
    matched: list[int] = field(default_factory=list)
    triggered: list[int] = field(default_factory=list)
    busy: int = 0
    notes: list[str] = field(default_factory=list)
    refusal: str = ""


def answer(data: bytes, trace: Callable[[TraceCall], TraceReply]) -> bytes | None:
    """None where Dynolog gives no reply."""
    try:
        call = json.loads(data)
    except (ValueError, RecursionError):
        return None
    try:
        reply = _reply(call, trace) if isinstance(call, dict) else None
    except FormatError as error:
        reply = {"status": f"failed with exception = {error}"}
    return None if reply is None else json.dumps(reply, sort_keys=True, separators=(",", ":")).encode()


def _reply(call: dict[str, Any], trace: Callable[[TraceCall], TraceReply]) -> dict[str, object] | None:
    match call.get("fn"):
        case "getStatus":
            return {"status": 1}
        case "getVersion":
            return {"version": _VERSION}
        case "dcgmProfPause":
            return {"status": False if "duration_s" in call else "failed"}
        case "dcgmProfResume":
            return {"status": False}
        case "setKinetOnDemandRequest" if "config" in call and "pids" in call:
            return _as_reply(trace(_trace_call(call)))
        case "setKinetOnDemandRequest":
            return {"status": "failed"}
    return None


def _trace_call(call: dict[str, Any]) -> TraceCall:
    config, pids = call["config"], call["pids"]
    if not isinstance(config, str):
        raise FormatError("config must be a string")
    if not isinstance(pids, list) or any(type(pid) is not int for pid in pids):
        raise FormatError("pids must be a list of whole numbers")
    numbers = {"job_id": call.get("job_id", 0), "process_limit": call.get("process_limit", 1000)}
    for name, number in numbers.items():
        if type(number) is not int:
            raise FormatError(f"{name} must be a whole number")
    return TraceCall(config, numbers["job_id"], pids, max(numbers["process_limit"], 0))


def _as_reply(result: TraceReply) -> dict[str, object]:
    # A refusal has the lists too: `dyno` panics without them.
    reply: dict[str, object] = {
        "processesMatched": result.matched,
        "activityProfilersTriggered": result.triggered,
        "activityProfilersBusy": result.busy,
        "eventProfilersTriggered": [],
        "eventProfilersBusy": 0,
    }
    if result.notes:
        reply["notes"] = result.notes
    if result.refusal:
        reply["status"] = f"failed with exception = {result.refusal}"
    return reply
