"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from forksafe_prof._base.config_file import ConfigFile
from forksafe_prof._base.errors import UsageError
from forksafe_prof._base.settings import Settings
from forksafe_prof._base.units import SECOND_NS, parse_duration_ns
from forksafe_prof._cli.terminal import say

_Command = TypeVar("_Command", bound=Callable[..., Any])
_LONGEST_NS = 30 * 24 * 3600 * SECOND_NS

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def output_options(command: _Command) -> _Command:
    command = click.option("--per-process", is_flag=True, help="Write FILE_<pid> for each process.")(command)
    return click.option(
        "-o",
        "--output",
        metavar="FILE",
        help="The trace file, ending in .json, .json.gz or .pftrace.  [default: fsprof-<date>-<time>.json]",
    )(command)


def _check_setting(ctx: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    if value is not None:
        try:
            Settings().updated({str(parameter.name): value})
        except UsageError as error:
            raise click.BadParameter(str(error).partition(": ")[2]) from None
    return value


def capture_options(command: _Command) -> _Command:
    text = "With their input shapes; implies --ops."
    command = click.option("--record-shapes", is_flag=True, default=None, help=text)(command)
    text = "Record GPU activity.  [default: wherever a process uses CUDA]"
    command = click.option("--gpu/--no-gpu", default=None, help=text)(command)
    command = click.option("--ops/--no-ops", default=None, help="Record PyTorch's operators.")(command)
    for flag, metavar, text in (
        ("--max-size", "SIZE", "Stop when the whole spool is this large.  [default: 1GB]"),
        ("--min-call", "DURATION", "With calls: drop shorter ones; 0 keeps all.  [default: 50us]"),
        ("--rate", "HZ", "Samples per second.  [default: 100]"),
        ("--python", "sample|calls|off", "How to record Python code.  [default: sample]"),
    ):
        command = click.option(flag, metavar=metavar, help=text, callback=_check_setting)(command)
    return command


def with_defaults(given: dict[str, object]) -> dict[str, object]:
    """Flags first, then this command's FSPROF_CONFIG. Each worker's own fills in the rest."""
    config = ConfigFile()
    if config.error:
        say(f"ignoring FSPROF_CONFIG: {config.error}")
    return config.values | {name: value for name, value in given.items() if value is not None}


def duration_ns(ctx: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    try:
        parsed = parse_duration_ns(value)
    except UsageError as error:
        raise click.BadParameter(str(error)) from None
    if not 0 < parsed <= _LONGEST_NS:
        raise click.BadParameter(f"{value!r} is not more than zero and at most 720h")
    return parsed
