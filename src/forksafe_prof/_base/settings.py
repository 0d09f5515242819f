"""The one table of options, which the CLI, the config file and `trace()` all read, and their values.

To add an option, give it a row in `OPTIONS` and an attribute in `Settings`. tests/base/test_options.py then
fails until docs/reference.md, and for a capture option the signature of `trace()`, have it too.
"""

from __future__ import annotations

import os

from forksafe_prof._base.errors import UsageError
from forksafe_prof._base.units import SECOND_NS, parse_amount, parse_duration_ns, parse_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Literal


def is_switched_off() -> bool:
    return os.environ.get("FSPROF", "").strip().lower() in ("0", "false", "no", "off")


class Option:
    """A row of `OPTIONS`. Not a dataclass, which every worker would have to import."""

    def __init__(
        self,
        name: str,
        attribute: str,
        parse: Callable[[object], object],
        default: str,
        *,
        per_capture: bool,
        flag: str = "",
        metavar: str = "",
        help: str = "",
        variable: str = "",
    ) -> None:
        self.name = name  # in the config file, `trace()`, `status()` and a capture's control file
        self.attribute = attribute  # of `Settings`
        self.parse = parse  # from what a user wrote to the attribute's value; raises UsageError
        self.default = default  # as a user would write it
        self.per_capture = per_capture  # whether a capture may set it for all its workers
        self.flag = flag  # as click spells it; empty if there is none
        self.metavar = metavar  # empty for a flag that takes no value
        self.help = help  # for --help; `{default}` is filled in
        self.variable = variable  # an environment variable that beats the config file


def _parse_python(value: object) -> object:
    if value not in ("sample", "calls", "off"):
        raise UsageError(f"{value!r} is not 'sample', 'calls' or 'off'")
    return value


def _parse_rate(value: object) -> float:
    expected = "a rate from 1 to 10000 Hz"
    rate_hz = parse_amount(value, {"": 1, "hz": 1, "khz": 1000}, expected)
    if not 1 <= rate_hz <= 10_000:
        raise UsageError(f"{value!r} is not {expected}")
    return rate_hz


def _parse_min_call(value: object) -> int:
    min_call_ns = parse_duration_ns(value)
    if min_call_ns > 3600 * SECOND_NS:
        raise UsageError(f"{value!r} is more than 1h (a bare number is seconds)")
    return min_call_ns


def _parse_max_size(value: object) -> int:
    size = parse_size(value)
    if size < 32_000:
        raise UsageError(f"{value!r} is less than the smallest spool, 32KB")
    return size


def _parse_switch(value: object) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise UsageError(f"{value!r} is not true or false")
    return str(value).lower() == "true"


def _parse_gpu(value: object) -> object:
    if str(value).lower() not in ("auto", "true", "false"):
        raise UsageError(f"{value!r} is not auto, true or false")
    return "auto" if str(value).lower() == "auto" else _parse_switch(value)


def _parse_flight(value: object) -> int:
    window_ns = 0 if str(value).strip().lower() in ("off", "false", "no") else parse_duration_ns(value)
    if window_ns > 3600 * SECOND_NS:
        raise UsageError(f"{value!r} is more than the longest past that is kept, 1h")
    return window_ns


def _parse_flight_size(value: object) -> int:
    size = parse_size(value)
    if not 2 * 10**6 <= size <= 10**10:
        raise UsageError(f"{value!r} is not a size from 2MB to 10GB")
    return size


def _parse_fork_deadline(value: object) -> int:
    deadline_ns = parse_duration_ns(value)
    if deadline_ns > 60 * SECOND_NS:
        raise UsageError(f"{value!r} is more than the longest deadline, 60s (a bare number is seconds)")
    return deadline_ns


# fmt: off
OPTIONS = {option.name: option for option in (
    Option("python", "python", _parse_python, "sample", per_capture=True,
           flag="--python", metavar="sample|calls|off",
           help="How to record Python code.  [default: {default}]"),
    Option("rate", "rate_hz", _parse_rate, "100", per_capture=True,
           flag="--rate", metavar="HZ",
           help="Samples per second.  [default: {default}]"),
    Option("min_call", "min_call_ns", _parse_min_call, "50us", per_capture=True,
           flag="--min-call", metavar="DURATION",
           help="With calls: drop shorter ones; 0 keeps all.  [default: {default}]"),
    Option("max_size", "max_bytes", _parse_max_size, "1GB", per_capture=True,
           flag="--max-size", metavar="SIZE",
           help="Keep the spool under this size, by keeping less detail.  [default: {default}]"),
    Option("ops", "ops", _parse_switch, "false", per_capture=True,
           flag="--ops/--no-ops",
           help="Record PyTorch's operators."),
    Option("record_shapes", "record_shapes", _parse_switch, "false", per_capture=True,
           flag="--record-shapes",
           help="With their input shapes; implies --ops."),
    Option("gpu", "gpu", _parse_gpu, "auto", per_capture=True,
           flag="--gpu/--no-gpu",
           help="Record GPU activity. This can slow the job afterwards.  [default: only for `fsprof run`]"),
    Option("flight", "flight_ns", _parse_flight, "off", per_capture=False,
           flag="--flight", metavar="DURATION", variable="FSPROF_FLIGHT",
           help="Keep this much of the past, for `fsprof snapshot`. With no capture option, implies --idle."),
    Option("flight_size", "flight_bytes", _parse_flight_size, "300MB", per_capture=False),
    Option("fork_deadline", "fork_deadline_ns", _parse_fork_deadline, "100ms", per_capture=False),
)}
# fmt: on
CAPTURE_OPTIONS = tuple(name for name, option in OPTIONS.items() if option.per_capture)


class Settings:
    """A parsed value for each option. Never changed once made, so threads and children can share one."""

    python: str
    rate_hz: float
    min_call_ns: int
    max_bytes: int
    ops: bool
    record_shapes: bool
    gpu: bool | Literal["auto"]
    flight_ns: int
    flight_bytes: int
    fork_deadline_ns: int

    @property
    def wants_ops(self) -> bool:
        return self.ops or self.record_shapes

    def updated(self, values: Mapping[str, object]) -> Settings:
        """A copy with these values, which are given by option name and as a user wrote them."""
        result = Settings()
        vars(result).update(vars(self))
        for name, value in values.items():
            if name not in OPTIONS:
                raise UsageError(f"unknown setting {name!r}; the settings are {', '.join(OPTIONS)}")
            try:
                setattr(result, OPTIONS[name].attribute, OPTIONS[name].parse(value))
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from None
        return result

    def for_monitor(self, only_given: bool = False) -> dict[str, str]:
        """What the monitor needs to know without Python, in a form that it can read."""
        fields = {
            "python": ("setting.python", self.python),
            "rate_hz": ("setting.period_ns", str(round(SECOND_NS / self.rate_hz))),
            "record_shapes" if self.record_shapes else "ops": ("setting.ops", str(int(self.wants_ops))),
        }
        return dict(field for name, field in fields.items() if not only_given or name in vars(self))

    def as_data(self) -> dict[str, object]:
        """By option name, with durations in seconds."""
        data = {}
        for name, option in OPTIONS.items():
            value = getattr(self, option.attribute)
            data[name] = value / SECOND_NS if option.attribute.endswith("_ns") else value
        return data


# The defaults are class attributes, so an instance holds only what was set.
for _option in OPTIONS.values():
    setattr(Settings, _option.attribute, _option.parse(_option.default))
