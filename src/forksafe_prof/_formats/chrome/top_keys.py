"""Gives the numbers in a trace's top-level keys their types back.

A tool that rewrote the file may have made 12 into "12" or 12.0, and null into "" or "null".
"""

import contextlib
import math
from typing import Any

_WHOLE = {"version", "pid", "ppid", "os_pid", "dropped", "folded", "rank", "world_size"}
_NULLS = ("", "null", "none")


def restore_types(key: str, value: Any) -> Any:
    if key not in ("fsprof", "distributedInfo") or not isinstance(value, dict):
        return _as_number(value, is_whole=True) if key == "baseTimeNanoseconds" else value
    listed = (entry for items in value.values() if isinstance(items, list) for entry in items)
    for entry in (value, *listed) if key == "fsprof" else (value,):
        for name in entry if isinstance(entry, dict) else ():
            if name in _WHOLE or name in ("cores", "cpu_quota") or name.endswith("_us"):
                entry[name] = _as_number(entry[name], name in _WHOLE)
    return value


def _as_number(value: object, is_whole: bool) -> object:
    """What is no number is returned as it is."""
    if isinstance(value, str):
        if value.strip().lower() in _NULLS:
            return None
        with contextlib.suppress(ValueError):
            return int(value)  # first, since a float cannot hold a Unix time in nanoseconds
        with contextlib.suppress(ValueError):
            value = number if math.isfinite(number := float(value)) else value
    return int(value) if is_whole and isinstance(value, float) and value.is_integer() else value
