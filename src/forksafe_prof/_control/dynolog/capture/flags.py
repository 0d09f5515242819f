"""`fsprof trace --kineto-config`: the flags that a Kineto config file stands for."""

from collections.abc import Callable
from typing import Any

from forksafe_prof._base.errors import UsageError
from forksafe_prof._control.dynolog.protocol import config, translation


def fill_in(flags: dict[str, Any], path: str, say: Callable[[str], None]) -> config.Config:
    """Sets those of the command's `flags` that the user did not give. Returns the parsed file."""
    parsed = config.read(path)
    if not flags["duration"] and not flags["steps"]:
        plan = translation.steps(parsed)
        flags |= {"duration": translation.duration_ns(parsed), "steps": plan and plan.count}
    if flags["output"] is None and (log_file := parsed.values.get("ACTIVITIES_LOG_FILE")):
        flags |= {"output": log_file, "per_process": True}
    options = translation.options(parsed)
    if flags["ops"] is False:
        del options["record_shapes"]  # which would turn operators on again
    flags |= {name: value for name, value in options.items() if flags[name] is None}
    if flags["cluster"]:
        _check_for_hosts(parsed, say)
    return parsed


def _check_for_hosts(parsed: config.Config, say: Callable[[str], None]) -> None:
    plan = translation.steps(parsed)
    if translation.start_ns(parsed) or (plan and (plan.first or plan.multiple > 1)):
        raise UsageError("hosts agree on a start of their own, so the Kineto config cannot set one")
    for note in translation.notes(parsed):
        say(note)
