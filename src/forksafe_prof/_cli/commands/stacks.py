"""fsprof stacks"""

import itertools
import sys

import click

from forksafe_prof._base import fsprof_dir
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._cli import filters, hosts, options, terminal
from forksafe_prof._cli.stacks_text.ranks import describe_world
from forksafe_prof._cli.stacks_text.threads import describe_workers
from forksafe_prof._control.cluster.fleet import Cluster
from forksafe_prof._control.local.capturing import NoMatchError
from forksafe_prof._control.local.stacks import TIMEOUT_NS, group_stacks, take_stacks
from forksafe_prof._report.live.places import StackData
from forksafe_prof._report.live.ranks import describe_worlds

_LONGEST_TIMEOUT_NS = 10 * SECOND_NS  # the longest that the daemon waits for workers' answers


@click.command("stacks")
@filters.filter_options
@click.option(
    "--timeout",
    metavar="DURATION",
    callback=options.duration_ns,
    help="How long to wait for answers; at most 10s.  [default: 2s]",
)
@click.option("--all", "unfold", is_flag=True, help="Show libraries' idle threads too.")
@hosts.cluster_options
@options.json_option
def command(
    cluster: Cluster | None,
    pids: tuple[int, ...],
    job: str,
    role: str,
    timeout: int | None,
    unfold: bool,
    as_json: bool,
) -> None:
    """Show what every thread of every worker is doing now, and where its tasks or greenlets wait.

    For a forked child, it also shows where it was forked and what the parent's other threads were doing
    then. For a distributed job, it looks twice, and ends with where each rank stands and which one the
    others wait for. Exits 0 if every match answered, 3 if only some did, and 1 if none did.
    """
    if timeout and timeout > _LONGEST_TIMEOUT_NS:
        raise click.BadParameter("it is at most 10s", param_hint="--timeout")
    if cluster:
        request = hosts.filters(cluster, pids, job, role) | {"timeout_ns": timeout or TIMEOUT_NS}
        answers, code = hosts.ask_all(cluster, "stacks", request)
        workers = [each | {"host": host} for host, answer in answers.items() for each in answer["workers"]]
        _show(workers, unfold, as_json)
        sys.exit(_exit_code(workers) or code)
    directory, selection = fsprof_dir.locate(), filters.select(pids, job, role)
    try:
        workers = take_stacks(directory, selection, timeout or TIMEOUT_NS)
    except NoMatchError as found:
        terminal.say(filters.why_no_match(directory, selection, found))
        workers = []
    _show(workers, unfold, as_json)
    sys.exit(_exit_code(workers))


def _exit_code(workers: list[StackData]) -> int:
    answered = sum(worker["answered"] for worker in workers)
    return 1 if not answered else 3 if answered < len(workers) else 0


def _show(workers: list[StackData], unfold: bool, as_json: bool) -> None:
    """The workers may be of several hosts. Ranks come last, since a terminal shows the end."""
    worlds = describe_worlds(workers)
    if as_json:
        terminal.print_json(
            {"worlds": worlds, "workers": workers, "groups": group_stacks(workers)}, sys.stdout
        )
    elif workers:
        for line in itertools.chain(describe_workers(workers, unfold), *map(describe_world, worlds)):
            terminal.write_line(line, sys.stdout)
