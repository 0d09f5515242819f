"""Options that several commands share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from forksafe_prof._base.errors import UsageError
from forksafe_prof._base.settings import CAPTURE_OPTIONS, OPTIONS
from forksafe_prof._base.units import SECOND_NS, parse_duration_ns
from forksafe_prof._cli.terminal import say

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_Command = TypeVar("_Command", bound=Callable[..., Any])
_LONGEST_NS = 30 * 24 * 3600 * SECOND_NS


class _FileName(click.types.StringParamType):
    """Any text, for which the shell offers files. `click.Path` would add its own checks and messages."""

    name = "file"

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem  # click 7 has none, and never calls this

        return [CompletionItem(incomplete, type="file")]


FILE = _FileName()
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
no_source_option = click.option("--no-source", is_flag=True, help="Leave the program's source out.")


def output_options(command: _Command, default: str = "fsprof-<date>-<time>.json") -> _Command:
    command = click.option("--per-process", is_flag=True, help="Write FILE_<pid> for each process.")(command)
    return click.option(
        "-o",
        "--output",
        metavar="FILE",
        type=FILE,
        help=f"The trace file, ending in .json, .json.gz or .pftrace.  [default: {default}]",
    )(command)


def setting_option(name: str) -> Callable[[_Command], _Command]:
    """The flag for a row of `OPTIONS`. The command gets the checked text, or None if it was not given."""
    option = OPTIONS[name]

    def check(ctx: click.Context, parameter: click.Parameter, value: object) -> object:
        if value is not None:
            try:
                option.parse(value)
            except UsageError as error:
                raise click.BadParameter(str(error)) from None
        return value

    kind: dict[str, Any] = {"metavar": option.metavar} if option.metavar else {"is_flag": True}
    text = option.help.format(default=option.default)
    return click.option(option.flag, name, default=None, help=text, callback=check, **kind)


def capture_options(command: _Command) -> _Command:
    for name in reversed(CAPTURE_OPTIONS):  # click lists the last decorator first
        command = setting_option(name)(command)
    return command


def with_defaults(given: dict[str, object]) -> dict[str, object]:
    """The flags that were given, over this command's FSPROF_CONFIG. Workers take the rest from their own."""
    from forksafe_prof._base.config_file import ConfigFile  # late: `run` must start without the C module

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
