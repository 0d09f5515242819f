"""fsprof stacks"""

import functools
import os
import sys
from collections.abc import Iterator

import click

from forksafe_prof._base import fsprof_dir
from forksafe_prof._base.source import read_source
from forksafe_prof._base.units import SECOND_NS, format_duration
from forksafe_prof._cli import filters, hosts, options, terminal
from forksafe_prof._cli.frames import describe_frames
from forksafe_prof._control.cluster.fleet import Cluster
from forksafe_prof._control.local.capturing import NoMatchError
from forksafe_prof._control.local.stacks import TIMEOUT_NS, StackData, group_stacks, take_stacks

_LONGEST_TIMEOUT_NS = 10 * SECOND_NS  # the longest that the daemon waits for workers' answers
_MOST_NAMED = 8
_MOST_TASK_NAMES = 3
_MOST_TASK_STACKS = 50


@click.command("stacks")
@filters.filter_options
@click.option(
    "--timeout",
    metavar="DURATION",
    callback=options.duration_ns,
    help="How long to wait for answers; at most 10s.  [default: 2s]",
)
@hosts.cluster_options
@options.json_option
def command(
    cluster: Cluster | None, pids: tuple[int, ...], job: str, role: str, timeout: int | None, as_json: bool
) -> None:
    """Show what every thread of every worker is doing now, and where its tasks or greenlets wait.

    For a forked child, it also shows where it was forked and what the parent's other threads were doing
    then. Exits 0 if every match answered, 3 if only some did, and 1 if none did.
    """
    if timeout and timeout > _LONGEST_TIMEOUT_NS:
        raise click.BadParameter("it is at most 10s", param_hint="--timeout")
    if cluster:
        request = hosts.filters(cluster, pids, job, role) | {"timeout_ns": timeout or TIMEOUT_NS}
        answers, code = hosts.ask_all(cluster, "stacks", request)
        workers = [each | {"host": host} for host, answer in answers.items() for each in answer["workers"]]
        show(workers, as_json)
        sys.exit(_exit_code(workers) or code)
    directory, selection = fsprof_dir.locate(), filters.select(pids, job, role)
    try:
        workers = take_stacks(directory, selection, timeout or TIMEOUT_NS)
    except NoMatchError as found:
        terminal.say(filters.why_no_match(directory, selection, found))
        workers = []
    show(workers, as_json)
    sys.exit(_exit_code(workers))


def _exit_code(workers: list[StackData]) -> int:
    answered = sum(worker["answered"] for worker in workers)
    return 1 if not answered else 3 if answered < len(workers) else 0


def show(workers: list[StackData], as_json: bool) -> None:
    """The workers may be of several hosts."""
    if as_json:
        return terminal.print_json({"workers": workers, "groups": group_stacks(workers)}, sys.stdout)
    for line in _describe(workers) if workers else ():
        terminal.write_line(line, sys.stdout)
    return None


def _describe(workers: list[StackData]) -> Iterator[str]:
    groups = group_stacks(workers)
    threads = sum(len(group["threads"]) for group in groups)
    yield (
        f"{_count(len(workers), 'worker')}, {_count(threads, 'thread')}, "
        f"{_count(len(groups), 'different stack')} (most recent call last)"
    )
    for group in groups:
        yield ""
        if len(group["threads"]) > 1:
            yield f"{len(group['threads'])} threads:"
        yield from _some([f"{_process(thread)}, {_thread(thread)}" for thread in group["threads"]])
        yield from _stack(group, _all_local(group["threads"]))
        yield from _describe_tasks(group["threads"])
    yield from _describe_forks(workers)
    for worker in workers:
        if worker["threads_left_out"]:
            yield from (
                "",
                f"{_process(worker)} has {worker['threads_left_out']} more threads, too many to show",
            )
        if not worker["answered"]:
            yield from ("", f"No stacks from {_process(worker)}: {worker['reason']}")
            yield from _some([f"  {_thread(thread)}" for thread in worker["threads"]])


def _describe_tasks(threads: list[StackData]) -> Iterator[str]:
    """Of threads that have the same stack. Their tasks are counted together."""
    alike: dict[str, list[tuple[StackData, StackData]]] = {}
    for thread in threads:
        for tasks in thread.get("tasks", ()):
            alike.setdefault(repr((tasks["frames"], tasks["depth"])), []).append((thread, tasks))
    counted = [(sum(tasks["count"] for _, tasks in members), members) for members in alike.values()]
    counted.sort(key=lambda pair: pair[0])
    for count, members in counted[:_MOST_TASK_STACKS]:
        first = members[0][1]
        names = [f'"{terminal.shorten(name, 40)}"' for _, tasks in members for name in tasks["names"]]
        names = list(dict.fromkeys(names))[:_MOST_TASK_NAMES]
        listed = f" ({', '.join(names)}{', ...' if count > len(names) else ''})" if names else ""
        owner = f"{_process(members[0][0])}, thread {members[0][0]['tid']}"
        where = (
            "" if len(threads) == 1 else f" in {owner if len(members) == 1 else f'{len(members)} threads'}"
        )
        yield f"  {_count(count, 'suspended ' + first['kind'])}{listed}{where}:"
        yield from (f"  {line}" for line in _stack(first, _all_local([thread for thread, _ in members])))
    if rest := sum(count for count, _ in counted[_MOST_TASK_STACKS:]):
        yield f"  ... and {rest} more that are suspended; --json lists them"
    if left_out := sum(thread.get("tasks_left_out", 0) for thread in threads):
        yield f"  ... and {left_out} more that are suspended, with too many different stacks to show"
    if any(thread.get("tasks_unread") for thread in threads):
        yield "  ... and perhaps more that are suspended, which there was no time to read"


def _describe_forks(workers: list[StackData]) -> Iterator[str]:
    """Children that were forked in the same circumstances, as a pool's are, share one entry."""
    alike: dict[str, tuple[StackData, bool, list[StackData]]] = {}
    for worker in workers:
        for is_ancestor, fork in enumerate(worker["forks"]):
            key = repr((worker["host"], is_ancestor, fork | {"age_s": 0}))
            alike.setdefault(key, (fork, bool(is_ancestor), []))[2].append(worker | {"age_s": fork["age_s"]})
    for fork, is_ancestor, children in alike.values():
        yield ""
        verb = "descends from a fork" if is_ancestor else "was forked"
        yield from _some([f"{_process(child)} {verb} {_age(child['age_s'])} ago" for child in children])
        if not fork["forker"]:
            yield f"  by pid {fork['parent']}, from C: its threads at that moment are not known"
            continue
        is_local = _all_local(children)
        yield f"  by pid {fork['parent']}, {_thread(fork['forker'])}, at:"
        yield from _stack(fork["forker"], is_local)
        others = fork["other_threads"]
        if not (count := len(others) + fork["threads_left_out"]):
            yield "  The parent had no other Python thread."
            continue
        yield f"  The parent had {_count(count, 'other thread')}; a lock held then stays locked in the child."
        by_stack: dict[str, list[StackData]] = {}
        for thread in others:
            by_stack.setdefault(repr(thread["frames"]), []).append(thread)
        for threads in sorted(by_stack.values(), key=len):
            yield from _some([f"  {_thread(thread)}, at the fork:" for thread in threads])
            yield from _stack(threads[0], is_local)
        if fork["threads_left_out"]:
            yield f"  ... and {fork['threads_left_out']} more, too many to note"


def _stack(owner: StackData, is_local: bool) -> Iterator[str]:
    frames = owner["frames"]
    if owner.get("torn"):
        yield "    ... its outer frames changed while they were read"
    yield from (f"    {line}" for line in describe_frames(frames, owner["depth"], owner.get("cut_at", 0)))
    if frames and is_local:
        lines, number = _source(frames[-1]["file"]), frames[-1]["line"]
        if 0 < number <= len(lines):
            yield f"      {terminal.shorten(lines[number - 1].strip(), 120)}"


@functools.cache
def _source(path: str) -> list[str]:
    source = read_source(path)
    return source.lines() if source else []


def _all_local(members: list[StackData]) -> bool:
    return all(member["host"] == os.uname().nodename for member in members)


def _process(worker: StackData) -> str:
    host = "" if _all_local([worker]) else f"{worker['host']} "
    return (
        f"{host}pid {worker['pid']} ({terminal.shorten(worker['role'] or worker.get('command') or '?', 60)})"
    )


def _thread(thread: StackData) -> str:
    name = f' "{terminal.shorten(thread["name"], 60)}"' if thread["name"] else ""
    state = " in ".join(filter(None, (thread.get("state"), thread.get("wchan"))))
    if thread.get("interpreter"):
        name += f" in interpreter {thread['interpreter']}"
    if state and thread.get("holds_gil"):  # a fork's note has no states, and its forker always holds the GIL
        state += ", holding the GIL"
    return f"thread {thread['tid']}{name}" + (f": {state}" if state else "")


def _some(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_NAMED + 1:
        return lines
    return [*lines[:_MOST_NAMED], f"  ... and {len(lines) - _MOST_NAMED} more; --json lists them all"]


def _age(seconds: float) -> str:
    return format_duration(round(seconds * SECOND_NS)) if seconds < 120 else f"{seconds / 60:.0f} min"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
