"""The command group, and the one place where errors become messages and exit codes."""

import importlib
import signal
import sys
from typing import Any

import click

from forksafe_prof import stop
from forksafe_prof._base.errors import FsprofError, UsageError, describe
from forksafe_prof._cli.installation import why_no_c_module
from forksafe_prof._cli.terminal import print_json, say

_COMMANDS = (
    "run",
    "trace",
    "ps",
    "stacks",
    "snapshot",
    "daemon",
    "report",
    "diff",
    "view",
    "merge",
    "recover",
    "doctor",
    "agent",
)


def _exit_without_c_module(command: str) -> None:
    """Every command but `run` needs it, even to be imported."""
    if command == "run" or not (reason := why_no_c_module()):
        return
    if command == "doctor" and "--json" in sys.argv:
        check = {"name": "python", "status": "failed", "message": reason}
        print_json({"ok": False, "checks": [check]}, sys.stdout)
    else:
        say(reason)
    sys.exit(1)


class _Group(click.Group):
    """Imports a command only when it is used, so that each starts quickly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        _exit_without_c_module(cmd_name)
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
        except MemoryError:
            pass  # until this block ends, the traceback holds on to all that filled the memory
        say(describe(MemoryError()))
        sys.exit(1)


def _show_version(ctx: click.Context, parameter: click.Parameter, is_given: bool) -> None:
    """`click.version_option` can look a package's version up only from click 8."""
    if is_given and not ctx.resilient_parsing:
        from importlib.metadata import version

        print(f"fsprof, version {version('forksafe-prof')}")
        ctx.exit()


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and exit.",
)
def _fsprof() -> None:
    """One timeline of a multi-process Python job, every worker included."""


def main() -> None:
    # Disarm, in case FSPROF=1 armed this command. The .pth entry skips `fsprof` by its name, which a link or
    # a wrapper script can hide.
    stop()
    if sys.argv[1:2] == ["run"] and signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # an early Ctrl-C ends it as it would end the command
    _fsprof(prog_name="fsprof")
