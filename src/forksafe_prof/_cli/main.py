"""The command group, and the one place where errors become messages and exit codes."""

import importlib
import signal
import sys
from typing import Any

import click

from forksafe_prof import stop
from forksafe_prof._base.errors import FsprofError, UsageError
from forksafe_prof._cli.terminal import say

_COMMANDS = (
    "run",
    "trace",
    "ps",
    "stacks",
    "snapshot",
    "daemon",
    "report",
    "view",
    "merge",
    "recover",
    "doctor",
    "agent",
)


class _Group(click.Group):
    """Imports a command only when it is used, so that each starts quickly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"forksafe_prof._cli.commands.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (FsprofError, OSError) as error:
            say(str(error))
            sys.exit(2 if isinstance(error, UsageError) else 1)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="forksafe-prof", prog_name="fsprof")
def _fsprof() -> None:
    """One timeline of a multi-process Python job, every worker included."""


def main() -> None:
    # Disarm, in case FSPROF=1 armed this command. The .pth entry skips `fsprof` by its name, which a link or
    # a wrapper script can hide.
    stop()
    if sys.argv[1:2] == ["run"] and signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # an early Ctrl-C ends it as it would end the command
    _fsprof(prog_name="fsprof")
