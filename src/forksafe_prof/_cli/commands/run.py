"""fsprof run. It imports the C module late, so that the command still runs if that cannot load."""

import os
import sys

import click

from forksafe_prof._base.output import check_output, default_output
from forksafe_prof._base.settings import Settings, is_switched_off
from forksafe_prof._cli import options
from forksafe_prof._cli.installation import why_no_c_module
from forksafe_prof._cli.running.command import CannotRunError, Command, end_as, say_if_possible


@click.command("run", context_settings={"allow_interspersed_args": False})
@options.output_options
@options.capture_options
@click.option("--idle", is_flag=True, help="Only arm the command, for a later `fsprof trace`.")
@options.setting_option("flight")
@options.json_option
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True, type=options.FILE)
def command(
    argv: tuple[str, ...],
    output: str | None,
    per_process: bool,
    idle: bool,
    flight: str | None,
    as_json: bool,
    **given: object,
) -> None:
    """Capture a command and all its Python descendants, with no daemon.

    Passes on stdio, signals and the exit status, and writes its own words to stderr only.
    """
    asks_for_capture = per_process or any(value is not None for value in (output, *given.values()))
    keeps_past = flight is not None and Settings().updated({"flight": flight}).flight_ns > 0
    if idle and asks_for_capture:
        raise click.UsageError("--idle records nothing, so it takes no output or capture options")
    # It is None if our caller closed it, and `print` would then write to the command's stdout.
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    wanted = Command(argv)
    try:
        if is_switched_off():
            say_if_possible("FSPROF=0 turns everything off, so the command runs with no capture")
            wanted.become(os.environ)
        if reason := why_no_c_module():
            say_if_possible(f"the command runs untraced, and {reason}")
            wanted.become(os.environ)
        from forksafe_prof._cli.running.capture import arming_environment, capture_command

        environment = arming_environment(argv, flight)
        if idle or (keeps_past and not asks_for_capture):
            wanted.become(environment)
        path = check_output(default_output() if output is None else output)
        capture_command(wanted, environment, options.with_defaults(given), path, per_process, as_json)
    except CannotRunError as error:
        say_if_possible(str(error))
        end_as(error.exit_code)
