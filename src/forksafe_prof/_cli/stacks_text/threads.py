"""Every thread's stack, with its tasks, and the notes of forks."""

import re
from collections.abc import Iterator

from forksafe_prof._cli import terminal
from forksafe_prof._cli.frames import describe_frames
from forksafe_prof._cli.stacks_text.words import format_age, name_pid, show_source
from forksafe_prof._control.local.stacks import group_stacks
from forksafe_prof._report.live.places import StackData

_MOST_NAMED = 8
_MOST_NAMES = 3
_MOST_TASK_STACKS = 50
_NUMBER = re.compile(r"[-_]\d+")


def describe_workers(workers: list[StackData], unfold: bool) -> Iterator[str]:
    groups = group_stacks(workers)
    threads = sum(len(group["threads"]) for group in groups)
    yield (
        f"{_count(len(workers), 'worker')}, {_count(threads, 'thread')}, "
        f"{_count(len(groups), 'different stack')} (most recent call last)"
    )
    folded = [] if unfold else [thread for group in groups for thread in group["threads"] if thread["idle"]]
    shown = (g | {"threads": [t for t in g["threads"] if unfold or not t["idle"]]} for g in groups)
    for group in sorted((group for group in shown if group["threads"]), key=lambda g: len(g["threads"])):
        yield ""
        if len(group["threads"]) > 1:
            yield f"{len(group['threads'])} threads:"
        yield from _some([f"{_process(thread)}, {_thread(thread)}" for thread in group["threads"]])
        yield from _stack(group)
        yield from _describe_tasks(group["threads"])
    if folded:
        yield from ("", _describe_folded(folded))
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


def _describe_folded(threads: list[StackData]) -> str:
    names = dict.fromkeys(terminal.shorten(_NUMBER.sub("", thread["name"]), 40) for thread in threads)
    named = [f'"{name}"' for name in names if name]
    listed = ", ".join(named[:_MOST_NAMES]) + ", ..." * (len(named) > _MOST_NAMES)
    count = _count(len(threads), "idle library thread")
    return f"{count} folded away{f' ({listed})' if listed else ''}; --all shows every thread."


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
        names = list(dict.fromkeys(names))[:_MOST_NAMES]
        listed = f" ({', '.join(names)}{', ...' if count > len(names) else ''})" if names else ""
        owner = f"{_process(members[0][0])}, thread {members[0][0]['tid']}"
        where = (
            "" if len(threads) == 1 else f" in {owner if len(members) == 1 else f'{len(members)} threads'}"
        )
        yield f"  {_count(count, 'suspended ' + first['kind'])}{listed}{where}:"
        yield from (f"  {line}" for line in _stack(first))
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
        yield from _some([f"{_process(child)} {verb} {format_age(child['age_s'])} ago" for child in children])
        if not fork["forker"]:
            yield f"  by pid {fork['parent']}, from C: its threads at that moment are not known"
            continue
        yield f"  by pid {fork['parent']}, {_thread(fork['forker'])}, at:"
        yield from _stack(fork["forker"])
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
            yield from _stack(threads[0])
        if fork["threads_left_out"]:
            yield f"  ... and {fork['threads_left_out']} more, too many to note"


def _stack(owner: StackData) -> Iterator[str]:
    if owner["torn"]:
        yield "    ... its outer frames changed while they were read"
    sources = {source["at"]: show_source(source["text"]) for source in owner["sources"]}
    lines = describe_frames(owner["frames"], owner["depth"], owner["cut_at"], sources)
    yield from (f"    {line}" for line in lines)


def _process(worker: StackData) -> str:
    role = terminal.shorten(worker["role"] or worker.get("command") or "?", 60)
    step = f", step {worker['step']}" if worker["step"] else ""
    return f"{name_pid(worker)} ({role}{step})"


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


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
