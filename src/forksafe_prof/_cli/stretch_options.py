"""--from, --to and --steps, which `report` and `view` share."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from forksafe_prof._base.errors import UsageError
from forksafe_prof._base.units import parse_duration_ns
from forksafe_prof._report.stretch import Wanted

_STEPS = re.compile(r"([0-9]{1,18})?(:([0-9]{1,18})?)?")


def _time_ns(ctx: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    try:
        ns = parse_duration_ns(value.removeprefix("-"))
    except UsageError:
        raise click.BadParameter(f"{value!r} is not a time such as 90s or 10m, or -1m from the end") from None
    return -max(ns, 1) if value.startswith("-") else ns


def _steps(
    ctx: click.Context, parameter: click.Parameter, value: str | None
) -> tuple[int | None, ...] | None:
    if value is None:
        return None
    if not value or not (found := _STEPS.fullmatch(value)):
        raise click.BadParameter(f"{value!r} is not steps' numbers such as 100:110, 100:, :110 or 100")
    first, stop = (int(text) if text else None for text in (found[1], found[3]))
    return (first, stop) if found[2] else (first, int(found[1]) + 1)


def stretch_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets all three as `stretch`."""

    @click.option(
        "--from",
        "from_ns",
        metavar="TIME",
        callback=_time_ns,
        help="Report from this time, such as 10m after the trace's start, or -1m before its end.",
    )
    @click.option("--to", "to_ns", metavar="TIME", callback=_time_ns, help="Report up to this time.")
    @click.option(
        "--steps",
        metavar="A:B",
        callback=_steps,
        help="Report on these steps, numbered as in ProfilerStep#N. Like a Python slice, 100:110 is 100 to "
        "109. Also 100:, :110 or 100.",
    )
    @wraps(command)
    def with_stretch(from_ns: int | None, to_ns: int | None, steps: Any, **others: Any) -> None:
        command(stretch=Wanted(from_ns, to_ns, steps), **others)

    return with_stretch
