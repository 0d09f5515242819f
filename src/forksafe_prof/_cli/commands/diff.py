"""fsprof diff"""

import sys

import click

from forksafe_prof._base.errors import FsprofError, UsageError
from forksafe_prof._base.units import parse_amount
from forksafe_prof._cli import options, terminal
from forksafe_prof._cli.diff_text import show_comparison
from forksafe_prof._cli.progress import analysis_progress
from forksafe_prof._report.diff.comparison import SAME, Comparison, compare
from forksafe_prof._report.diff.runs import SECOND, STEP
from forksafe_prof._report.loading import open_job

_SLOWER_STATUS = 3


def _share(ctx: click.Context, parameter: click.Parameter, value: str | None) -> float | None:
    """The sign is required, since 0.1 could mean a tenth or a thousandth."""
    if value is None:
        return None
    try:
        if value.endswith("%"):
            return parse_amount(value[:-1], {"": 0.01}, "")
    except UsageError:
        pass
    raise click.BadParameter(f"{value!r} is not a percentage such as 10%")


@click.command("diff")
@click.argument("before", type=options.FILE)
@click.argument("after", type=options.FILE)
@click.option(
    "--fail-over",
    metavar="10%",
    callback=_share,
    help="Exit 3 if the run, or its step, is slower by more than this.",
)
@options.json_option
def command(before: str, after: str, fail_over: float | None, as_json: bool) -> None:
    """Say what got slower or faster between two traces.

    Reads our traces and Kineto's. Where both have steps, times are for one step.
    """
    with (
        analysis_progress() as progress,
        open_job([before], progress) as old,
        open_job([after], progress) as new,
    ):
        comparison = compare(old, new)
    if as_json:
        terminal.print_json(comparison, sys.stdout)
    else:
        show_comparison(comparison, sys.stdout)
    if fail_over is not None:
        _exit_if_slower(comparison, fail_over)


def _exit_if_slower(comparison: Comparison, limit: float) -> None:
    if comparison["per"] == SECOND:
        raise FsprofError(
            "--fail-over has no time to judge: the length of a timed capture says nothing. "
            "Trace whole runs with `fsprof run`, or steps"
        )
    times_s = {"step": (comparison["before_s"], comparison["after_s"])} if comparison["per"] == STEP else {}
    if comparison["runs_are_comparable"]:
        times_s["run"] = comparison["before"]["duration_s"], comparison["after"]["duration_s"]
    for name, (before_s, after_s) in times_s.items():
        if (share := round(after_s / before_s - 1, 9)) > limit:
            is_noise = name == comparison["per"] and comparison["verdict"] == SAME
            doubt = ", though noise or a busier machine could explain that" * is_noise
            terminal.say(f"the {name} is {share:.1%} slower, which is over {100 * limit:g}%{doubt}")
            sys.exit(_SLOWER_STATUS)
