"""What the commands that reach other hosts share: options, progress bars, and reports of failed hosts."""

import contextlib
import functools
import inspect
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from forksafe_prof._base.errors import UsageError
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._cli import options, signals, terminal
from forksafe_prof._control.cluster import agent_requests, hostlist, launchers
from forksafe_prof._control.cluster.fleet import Cluster, Fleet
from forksafe_prof._control.cluster.wire import Message

_TIMEOUT_NS = 30 * SECOND_NS
_MOST_BARS = 16
_MOST_NAMES = 8
_OPTIONS = (
    click.option("--hosts", metavar="A,B", multiple=True, help="Other hosts, by ssh: a,b or node[01-16]."),
    click.option(
        "--hostfile", metavar="FILE", type=options.FILE, help="The same from a file, one to a line."
    ),
    click.option("--slurm-job", metavar="ID", help="This Slurm job on its nodes, by srun."),
    click.option("--via", metavar="'CMD {host}'", help="Reach hosts with this command, not with ssh."),
    click.option("--remote-fsprof", metavar="CMD", help="How to run fsprof there.  [default: fsprof]"),
    click.option(
        "--host-timeout",
        "timeout_ns",
        metavar="DURATION",
        callback=options.duration_ns,
        help="Leave out a host that is silent for this long.  [default: 30s]",
    ),
)


def cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options for other hosts. The command gets them as one `cluster`, or None if none was given."""

    @functools.wraps(command)
    def with_cluster(**given: Any) -> None:
        chosen = {name: given.pop(name) for name in inspect.signature(_cluster).parameters}
        command(cluster=_cluster(**chosen), **given)

    decorated: Callable[..., None] = with_cluster
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def _cluster(
    hosts: tuple[str, ...],
    hostfile: str | None,
    slurm_job: str | None,
    via: str | None,
    remote_fsprof: str | None,
    timeout_ns: int | None,
) -> Cluster | None:
    if not hosts and hostfile is None and slurm_job is None and via is None:
        if remote_fsprof is not None or timeout_ns:
            raise UsageError("--remote-fsprof and --host-timeout go with --hosts, --slurm-job or --via")
        return None
    timeout_ns = timeout_ns or _TIMEOUT_NS
    fsprof = launchers.split_command("fsprof" if remote_fsprof is None else remote_fsprof, "--remote-fsprof")
    names = hostlist.parse([*hosts, *(() if hostfile is None else hostlist.read_file(hostfile))])
    if hosts and not names:
        raise UsageError("--hosts names no host")
    job = ""
    if slurm_job is not None:
        job, nodes = launchers.find_slurm_job(slurm_job, timeout_ns)
        if outside := [name for name in names if name not in nodes]:
            raise UsageError(f"Slurm job {slurm_job} does not run on {some_of(outside)}")
        names = names or nodes
    if via is None:
        launchers.require(*(("srun", "--slurm-job") if job else ("ssh", "--hosts")))
        return Cluster(names, launchers.Srun(job) if job else launchers.Ssh(), fsprof, timeout_ns, job)
    words = launchers.split_command(via, "--via")
    launchers.require(words[0], "--via")
    if launchers.HOST in via and not names:
        raise UsageError(f"--via has {launchers.HOST}, so it needs --hosts, --hostfile or --slurm-job")
    if launchers.HOST not in via and len(names) > 1:
        raise UsageError(f"--via needs {launchers.HOST} in it to reach more than one host")
    only = next(word for word in reversed(words) if not word.startswith("-"))
    return Cluster(names or [only], launchers.Via(words), fsprof, timeout_ns, job)


def filters(cluster: Cluster, pids: tuple[int, ...] = (), job: str = "", role: str = "") -> Message:
    """The filters, as a part of a request to the agents."""
    if pids and len(cluster.hosts) > 1:
        raise UsageError("a pid names a process on one host; across several, select by --job or --role")
    return {"filters": {"pids": pids, "job": job, "role": role, "slurm_job": cluster.slurm_job}}


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


@contextlib.contextmanager
def progress_by_host() -> Iterator[Callable[[Fleet], None]]:
    """Shows a bar for each host, on a terminal. If there are too many, those still busy come first."""
    if not sys.stderr.isatty():
        yield lambda fleet: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def show(fleet: Fleet) -> None:
        busy, table = set(fleet.busy), Table.grid(padding=(0, 1))
        shown = set(
            sorted(fleet.hosts, key=lambda h: (h not in busy, not h.outcome, h.activity[1]))[:_MOST_BARS]
        )
        for host in filter(shown.__contains__, fleet.hosts):
            label, fraction = host.activity
            table.add_row(Text(host.name), ProgressBar(1, fraction, 24), Text(terminal.printable(label)))
        if hidden := len(fleet.hosts) - len(shown):
            table.add_row(Text(f"and {hidden} more"), "", Text(f"waiting for {len(busy)} in all"))
        if fleet.is_recording:
            table.add_row("", Text("Ctrl-C to end"), "")
        live.update(table, refresh=True)

    with Live(
        console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
    ) as live:
        yield show


def say_what_is_missing(entries: list[Message]) -> None:
    """Hosts with the same trouble share a line, and the details are those of the first."""
    alike: dict[tuple[str, str], list[Message]] = {}
    for entry in entries:
        if entry["outcome"] != "traced":
            alike.setdefault((entry["outcome"], entry["reason"].partition("\n")[0]), []).append(entry)
    for (outcome, reason), (first, *others) in alike.items():
        details = first["reason"].split("\n")[1:]
        if any(other["reason"] != first["reason"] for other in others):
            details.insert(0, f"On {first['host']}:")
        names = ", ".join(entry["host"] for entry in (first, *others))
        terminal.say("\n".join([f"{names} {outcome}: {reason}", *details]))


def unwind_on_signals() -> None:
    """Makes SIGTERM and SIGHUP raise KeyboardInterrupt, so that our clean-up runs.

    Otherwise unfinished files would stay, and so would the launchers, which are in sessions of their own.
    """
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # not under nohup
            signal.signal(number, signal.default_int_handler)


def ask_all(cluster: Cluster, kind: str, request: Message) -> tuple[dict[str, Message], int]:
    """One question to every host. Returns the answers by host, and the exit code."""

    def leave_if_asked(fleet: Fleet) -> None:
        # Raised here and not in the signal handler. That could raise just after a launcher has started and
        # before we have stored it, and then nothing would end it.
        if count_signals():
            raise KeyboardInterrupt

    with signals.interruptions() as count_signals, progress_by_host() as show, Fleet(cluster) as fleet:
        fleet.watchers = [leave_if_asked, show]
        fleet.connect()
        answers = agent_requests.ask(fleet, kind, lambda host: request)
    entries = [host.as_data() for host in fleet.hosts]
    say_what_is_missing(entries)
    failed = any(entry["outcome"] not in ("traced", "skipped") for entry in entries)
    return {host.name: answer for host, answer in answers.items()}, (0 if not failed else 3 if answers else 1)
