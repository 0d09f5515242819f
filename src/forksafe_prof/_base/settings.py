"""The settings, and their checks. The CLI, `trace()` and the config file all go through here."""

from __future__ import annotations

import os

from forksafe_prof._base.errors import UsageError
from forksafe_prof._base.units import MS_NS, SECOND_NS, parse_amount, parse_duration_ns, parse_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

CAPTURE_OPTIONS = ("python", "rate", "min_call", "max_size", "ops", "record_shapes", "gpu")


def is_switched_off() -> bool:
    return os.environ.get("FSPROF", "").strip().lower() in ("0", "false", "no", "off")


class Settings:
    """Never changed once made, so threads and children can share one."""

    python = "sample"
    rate_hz = 100.0
    min_call_ns = 50_000
    max_bytes = 10**9
    fork_deadline_ns = 100 * MS_NS
    ops = False
    record_shapes = False
    flight_ns = 0
    flight_bytes = 300 * 10**6
    gpu = True

    @property
    def wants_ops(self) -> bool:
        return self.ops or self.record_shapes

    def updated(self, values: Mapping[str, object]) -> Settings:
        result = Settings()
        vars(result).update(vars(self))
        for name, value in values.items():
            if name not in _CHECKS:
                raise UsageError(f"unknown setting {name!r}; the settings are {', '.join(_CHECKS)}")
            attribute, check = _CHECKS[name]
            try:
                checked = check(value)
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from None
            if attribute:
                setattr(result, attribute, checked)
        return result

    def as_data(self) -> dict[str, object]:
        return {
            "python": self.python,
            "rate": self.rate_hz,
            "min_call": self.min_call_ns / SECOND_NS,
            "max_size": self.max_bytes,
            "ops": self.ops,
            "record_shapes": self.record_shapes,
            "gpu": self.gpu,
            "fork_deadline": self.fork_deadline_ns / SECOND_NS,
            "flight": self.flight_ns / SECOND_NS,
            "flight_size": self.flight_bytes,
        }


def _check_python(value: object) -> object:
    if value not in ("sample", "calls", "off"):
        raise UsageError(f"{value!r} is not 'sample', 'calls' or 'off'")
    return value


def _check_rate(value: object) -> float:
    expected = "a rate from 1 to 10000 Hz"
    rate_hz = parse_amount(value, {"": 1, "hz": 1, "khz": 1000}, expected)
    if not 1 <= rate_hz <= 10_000:
        raise UsageError(f"{value!r} is not {expected}")
    return rate_hz


def _check_min_call(value: object) -> int:
    min_call_ns = parse_duration_ns(value)
    if min_call_ns > 3600 * SECOND_NS:
        raise UsageError(f"{value!r} is more than 1h (a bare number is seconds)")
    return min_call_ns


def _check_max_size(value: object) -> int:
    size = parse_size(value)
    if size < 32_000:
        raise UsageError(f"{value!r} is less than the smallest spool, 32KB")
    return size


def _check_fork_deadline(value: object) -> int:
    deadline_ns = parse_duration_ns(value)
    if deadline_ns > 60 * SECOND_NS:
        raise UsageError(f"{value!r} is more than the longest deadline, 60s (a bare number is seconds)")
    return deadline_ns


def _check_flight(value: object) -> int:
    window_ns = 0 if str(value).strip().lower() in ("off", "false", "no") else parse_duration_ns(value)
    if window_ns > 3600 * SECOND_NS:
        raise UsageError(f"{value!r} is more than the longest past that is kept, 1h")
    return window_ns


def _check_flight_size(value: object) -> int:
    size = parse_size(value)
    if not 2 * 10**6 <= size <= 10**10:
        raise UsageError(f"{value!r} is not a size from 2MB to 10GB")
    return size


def _check_switch(value: object) -> object:
    if str(value).lower() not in ("true", "false"):
        raise UsageError(f"{value!r} is not true or false")
    return str(value).lower() == "true"


_CHECKS: dict[str, tuple[str | None, Callable[[object], object]]] = {
    "python": ("python", _check_python),
    "rate": ("rate_hz", _check_rate),
    "min_call": ("min_call_ns", _check_min_call),
    "max_size": ("max_bytes", _check_max_size),
    "fork_deadline": ("fork_deadline_ns", _check_fork_deadline),
    "flight": ("flight_ns", _check_flight),
    "flight_size": ("flight_bytes", _check_flight_size),
    "ops": ("ops", _check_switch),
    "record_shapes": ("record_shapes", _check_switch),
    "gpu": ("gpu", _check_switch),
}
