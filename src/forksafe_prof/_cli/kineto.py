"""The --kineto-config option of fsprof trace."""

import functools
from collections.abc import Callable
from typing import Any

import click

from forksafe_prof._base.errors import UsageError
from forksafe_prof._cli.terminal import say
from forksafe_prof._control.dynolog.protocol import config, translation


def config_option(command: Callable[..., None]) -> Callable[..., None]:
    """Fills in the flags that were not given. The command gets the parsed file, or None."""

    @functools.wraps(command)
    def with_config(kineto_config: str | None, **given: Any) -> None:
        parsed = None if kineto_config is None else config.read(kineto_config)
        if parsed:
            _fill_in(given, parsed)
        if parsed and given.get("cluster"):
            _check_for_hosts(parsed)
        command(kineto_config=parsed, **given)

    text = "Take the capture that this Kineto config describes. Flags beat it."
    return click.option("--kineto-config", metavar="FILE", help=text)(with_config)


def _fill_in(given: dict[str, Any], parsed: config.Config) -> None:
    if not given["duration"] and not given["steps"]:
        plan = translation.steps(parsed)
        given |= {"duration": translation.duration_ns(parsed), "steps": plan and plan.count}
    if given["output"] is None and (log_file := parsed.values.get("ACTIVITIES_LOG_FILE")):
        given |= {"output": log_file, "per_process": True}
    options = translation.options(parsed)
    if given["ops"] is False:
        del options["record_shapes"]  # which would turn operators on again
    given |= {name: value for name, value in options.items() if given.get(name) is None}


def _check_for_hosts(parsed: config.Config) -> None:
    plan = translation.steps(parsed)
    if translation.start_ns(parsed) or (plan and (plan.first or plan.multiple > 1)):
        raise UsageError("hosts agree on a start of their own, so the Kineto config cannot set one")
    for note in translation.notes(parsed):
        say(note)
