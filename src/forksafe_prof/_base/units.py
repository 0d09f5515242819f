"""Durations and sizes as people write them."""

from __future__ import annotations

from forksafe_prof._base.errors import UsageError

MS_NS = 1_000_000
SECOND_NS = 1_000_000_000
NEVER_NS = 2**63 - 1

_SECONDS = {"": 1, "ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES: dict[str, float] = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _BYTES |= {_prefix: 1000**_power, f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


def parse_duration_ns(value: object) -> int:
    """A bare number is seconds."""
    return round(parse_amount(value, _SECONDS, "a duration such as 500ms, 2s, 1.5 or 1m") * SECOND_NS)


def parse_size(value: object) -> int:
    return round(parse_amount(value, _BYTES, "a size such as 500KB, 200MB or 1GB"))


def parse_amount(value: object, units: dict[str, float], expected: str) -> float:
    text = str(value).strip().lower()
    number = text.rstrip("abcdefghijklmnopqrstuvwxyzµ")
    try:
        amount = float(number) * units[text[len(number) :]]
    except (ValueError, KeyError):
        amount = -1
    if not 0 <= amount < 1e18:
        raise UsageError(f"{value!r} is not {expected}")
    return amount


def format_duration(ns: int) -> str:
    return f"{ns / MS_NS:.0f} ms" if ns < SECOND_NS else f"{ns / SECOND_NS:.1f} s"


def format_size(size: float) -> str:
    for unit in ("bytes", "KB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} GB"
