"""Stacks in the formats of other tools: speedscope's, and the collapsed lines of flamegraph.pl."""

import json
import os
from collections.abc import Callable, Iterator
from itertools import islice

from forksafe_prof._report import tables
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Job, Thread
from forksafe_prof._report.stacks import combined

Write = Callable[[bytes], object]
_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def write_collapsed(job: Job, write: Write) -> None:
    """A line for each stack of each role, with its microseconds."""
    for role in tables.roles_of(job):
        profile = combined(thread.profile() for process in role.processes for thread in process.threads)
        for stack, time in profile.times.items():
            if microseconds := round(time.wall_ns / 1000):
                names = map(_one_field, (role.name, *map(str, stack.functions())))
                write(f"{';'.join(names)} {microseconds}\n".encode())


def _one_field(name: str) -> str:
    """The format has no escapes."""
    return "".join(c if c.isprintable() else " " for c in name).replace(";", ",")


def write_speedscope(job: Job, write: Write) -> None:
    """A profile for each thread, in order of time."""
    numbers: dict[Function, int] = {}
    name = os.path.basename(job.files[0])
    write(_opened({"$schema": _SCHEMA, "exporter": "forksafe-prof", "name": name}, "profiles"))
    threads = ((process, thread) for process in job.processes for thread in process.threads)
    for index, (process, thread) in enumerate(threads):
        head = {
            "type": "sampled",
            "name": f"{job.name_of(process)} (pid {process.pid}) {thread.name}",
            "unit": "nanoseconds",
            "startValue": 0,
            "endValue": sum(row[1] - row[0] for row in thread.segments),
        }
        write(b"," * (index > 0) + _opened(head, "samples"))
        _write_items(_samples(thread, numbers), write)
        write(b'],"weights":[')
        _write_items((row[1] - row[0] for row in thread.segments), write)
        write(b"]}\n")
    write(b'],"shared":{"frames":[')
    _write_items(
        (function._asdict() if function.file else {"name": function.name} for function in numbers), write
    )
    write(b"]}}\n")


def _samples(thread: Thread, numbers: dict[Function, int]) -> Iterator[list[int]]:
    for row in thread.segments:
        yield [
            numbers.setdefault(function, len(numbers)) for function in thread.stacks.all[row[2]].functions()
        ]


def _opened(head: object, key: str) -> bytes:
    """An object, up to the first item of the list that is its last key."""
    return f'{json.dumps(head)[:-1]},"{key}":['.encode()


def _write_items(items: Iterator[object], write: Write) -> None:
    separator = ""
    while batch := list(islice(items, 1000)):
        write((separator + json.dumps(batch, separators=(",", ":"))[1:-1]).encode())
        separator = ","
