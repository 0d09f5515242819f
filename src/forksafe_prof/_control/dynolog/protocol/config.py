"""Kineto's config text: one KEY=VALUE a line. A bad line refuses the whole text."""

import difflib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from forksafe_prof._base.config_file import decode_text
from forksafe_prof._base.errors import UsageError, describe

MAX_BYTES = 64 * 1024
_LATEST_MS = 10_000  # as Kineto
_EARLIEST_MS = 24 * 3600 * 1000

_TYPES = """
    cpu_op user_annotation gpu_user_annotation gpu_memcpy gpu_memset kernel external_correlation cuda_runtime
    cuda_driver cpu_instant_event python_function overhead cuda_sync cuda_event mtia_runtime mtia_ccp_events
    mtia_insight mtia_counters glow_runtime cuda_profiler_range hpu_op xpu_runtime xpu_driver xpu_sync
    xpu_scope_profiler collective_comm privateuse1_runtime privateuse1_driver hardware_counters
"""


@dataclass
class Config:
    values: dict[str, Any] = field(default_factory=dict)  # checked, and under each key's main name
    unknown: list[str] = field(default_factory=list)  # a note for each key that is not Kineto's

    @property
    def by_steps(self) -> bool:
        return "PROFILE_START_ITERATION" in self.values or bool(
            self.values.get("PROFILE_START_ITERATION_ROUNDUP")
        )


def _integer(text: str, least: int = 0, most: int = 2**31 - 1) -> int:
    if not (re.fullmatch(r"\+?[0-9]{1,19}", text) and least <= int(text) <= most):
        raise ValueError(f"a whole number from {least} to {most}, with no unit")
    return int(text)


def _switch(text: str) -> bool:
    if text.lower() in ("y", "yes", "t", "true", "1"):
        return True
    if text.lower() in ("n", "no", "f", "false", "0"):
        return False
    raise ValueError("true or false")


def _moment(text: str) -> int:
    return _integer(text, most=2**63 - 1)


def _start_time(text: str) -> int:
    start_ms, now_ms = _moment(text), time.time_ns() // 10**6
    if start_ms and not now_ms - _LATEST_MS <= start_ms <= now_ms + _EARLIEST_MS:
        raise ValueError(f"0, or Unix milliseconds from 10 s ago to a day ahead (it is now {now_ms})")
    return start_ms


def _types(text: str) -> frozenset[str]:
    names = frozenset(name.strip().lower() for name in text.split(",")) - {""}
    if foreign := sorted(names.difference(_TYPES.split())):
        raise ValueError(f"a list of activity types: Kineto has no {foreign[0][:40]!r}")
    if not names:
        raise ValueError("a list of activity types, such as cpu_op,kernel")
    return names


def _path(text: str) -> str:
    if not text or text[0] in "'\"":
        raise ValueError("a path, with no quotes")
    return text


_CHECKS: dict[str, Callable[[str], object]] = {
    "ACTIVITIES_LOG_FILE": _path,
    "ACTIVITIES_DURATION_MSECS": lambda text: _integer(text, 1),
    "ACTIVITIES_DURATION_SECS": lambda text: 1000 * _integer(text, 1, (2**31 - 1) // 1000),
    "ACTIVITIES_WARMUP_PERIOD_SECS": _integer,
    "ACTIVITIES_WARMUP_ITERATIONS": _integer,
    "ACTIVITIES_ITERATIONS": _integer,
    "PROFILE_START_TIME": _start_time,
    "PROFILE_START_ITERATION": _integer,
    "PROFILE_START_ITERATION_ROUNDUP": _integer,
    "ACTIVITY_TYPES": _types,
    "ACTIVITIES_ENABLED": _switch,
    "PROFILE_REPORT_INPUT_SHAPES": _switch,
    "CLIENT_INTERFACE_ENABLE_OP_INPUTS_COLLECTION": _switch,
    "PROFILE_WITH_STACK": _switch,
    "PYTHON_STACK_TRACE": _switch,
    "PROFILE_WITH_FLOPS": _switch,
    "PROFILE_WITH_MODULES": _switch,
    "PROFILE_PROFILE_MEMORY": _switch,
    "PROFILE_MEMORY": _switch,
    "PROFILE_MEMORY_DURATION_MSECS": _integer,
    "ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB": _integer,
    "ACTIVITIES_DISPLAY_CUDA_SYNC_WAIT_EVENTS": _switch,
    "CUPTI_PER_THREAD_BUFFER_ENABLED": _switch,
    "ROCTRACER_MAX_EVENTS": _integer,
    "REQUEST_TRACE_ID": str,
    "REQUEST_GROUP_TRACE_ID": str,
    "CUSTOM_CONFIG": str,
    "VERBOSE_LOG_LEVEL": _integer,
    "VERBOSE_LOG_MODULES": str,
    "ON_DEMAND_CONFIG_UPDATE_INTERVAL_SECS": _integer,
    "ENABLE_IPC_FABRIC": _switch,
}
_MAIN_NAMES = {
    "ACTIVITIES_DURATION_SECS": "ACTIVITIES_DURATION_MSECS",
    "CLIENT_INTERFACE_ENABLE_OP_INPUTS_COLLECTION": "PROFILE_REPORT_INPUT_SHAPES",
    "PYTHON_STACK_TRACE": "PROFILE_WITH_STACK",
}
_MOST_UNKNOWN = 20


def parse(text: str, was_accepted: bool = False) -> Config:
    """Raises UsageError for a bad line. With `was_accepted`, a start time may since have become too old."""
    checks = _CHECKS | {"PROFILE_START_TIME": _moment} if was_accepted else _CHECKS
    if len(text.encode("utf-8", "replace")) > MAX_BYTES:
        raise UsageError(f"the config is longer than {MAX_BYTES // 1024} KiB")
    config, lines, unknown = Config(), {}, {}
    for number, whole in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        # A BOM can also start a later line: Dynolog puts text of its own before the user's.
        line = whole.partition("#")[0].strip().lstrip("\ufeff").strip()
        if not line:
            continue
        key, _, value = (part.strip() for part in line.partition("="))
        if line.count("=") != 1 or not key:
            raise UsageError(f"line {number}: {line[:80]!r} is not KEY=VALUE with exactly one '='")
        if not (key + value).isprintable():
            raise UsageError(f"line {number}: {line[:80]!r} holds a character that is not printable")
        if key not in _CHECKS:
            unknown[key] = number
            continue
        name = _MAIN_NAMES.get(key, key)
        try:
            config.values[name], lines[name] = checks[key](value), number
        except ValueError as expected:
            raise UsageError(f"line {number}: {key}: {value[:80]!r} is not {expected}") from None
    _check_whole(config, lines)
    config.unknown = [_why_unknown(key, number) for key, number in list(unknown.items())[:_MOST_UNKNOWN]]
    if len(unknown) > _MOST_UNKNOWN:
        config.unknown.append(f"{len(unknown) - _MOST_UNKNOWN} more keys are not Kineto's")
    return config


def _check_whole(config: Config, lines: dict[str, int]) -> None:
    if not config.values.get("ACTIVITIES_ENABLED", True):
        raise UsageError(
            f"line {lines['ACTIVITIES_ENABLED']}: ACTIVITIES_ENABLED is false: nothing to record"
        )
    if config.by_steps and not config.values.get("ACTIVITIES_ITERATIONS"):
        number = min(number for key, number in lines.items() if key.startswith("PROFILE_START_ITERATION"))
        raise UsageError(f"line {number}: a trace by iterations needs ACTIVITIES_ITERATIONS of 1 or more")


def _why_unknown(key: str, number: int) -> str:
    close = difflib.get_close_matches(key[:80].upper(), _CHECKS, 1, 0.85)
    hint = f" (the closest is {close[0]})" if close else ""
    return f"line {number}: {key[:80]} is not a key of Kineto's traces, and is not used{hint}"


def read(path: str) -> Config:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"the config is longer than {MAX_BYTES // 1024} KiB")
        return parse(decode_text(data))
    except (OSError, UsageError) as error:
        raise UsageError(f"cannot use {path}: {describe(error)}") from None
