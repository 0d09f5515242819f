"""Exports the figures that the capture's owner took from outside."""

import math
from collections.abc import Iterator
from struct import Struct
from typing import Any

from forksafe_prof._formats.conventions import RESIDENT
from forksafe_prof._formats.sink import Sink
from forksafe_prof._spool import layout


def readings(path: str, row: Struct) -> Iterator[tuple[Any, ...]]:
    try:
        with open(path, "rb") as file:
            while len(data := file.read(row.size)) == row.size:
                yield row.unpack(data)
    except FileNotFoundError:
        return


def write_resources(sink: Sink, pid: int, path: str) -> int:
    """Returns when the process was last seen alive, or 0."""
    before: tuple[int, ...] | None = None
    for reading in readings(path, layout.RESOURCES):
        time_ns, cpu_ns, resident, read, written = reading
        sink.counter(pid, RESIDENT, time_ns, round(resident / 1e6, 2))
        if before and (elapsed_ns := time_ns - before[0]) > 0:
            # A counter's value holds from its time onwards, so a rate goes at the start of its interval.
            sink.counter(pid, "CPU (%)", before[0], round(100 * (cpu_ns - before[1]) / elapsed_ns, 1))
            sink.counter(pid, "read (MB/s)", before[0], round(1e3 * (read - before[3]) / elapsed_ns, 3))
            sink.counter(pid, "written (MB/s)", before[0], round(1e3 * (written - before[4]) / elapsed_ns, 3))
        before = reading
    return before[0] if before else 0


def describe_load(path: str, start_ns: int, end_ns: int) -> dict[str, float]:
    """The keys of a process that recorded for this stretch, as far as they are known.

    The readings seldom reach to its very ends, which count at the same rate as the rest.
    """
    first = last = None
    for reading in readings(path, layout.LOAD):
        if first is None or reading[0] <= start_ns:
            first = reading
        last = reading
        if reading[0] >= end_ns:
            break
    if not first or not last:
        return {}
    elapsed_ns, other_ns, throttled_ns = (last[column] - first[column] for column in range(3))
    quota, knows_other = last[3], first[4] and last[4]
    keys = {"cpu_quota": round(quota, 3)} if 0 < quota < math.inf else {}
    if elapsed_ns > 0:
        scale = max(end_ns - start_ns, 0) / elapsed_ns / 1000
        keys |= {"throttled_us": round(throttled_ns * scale)} if keys else {}
        keys |= {"other_cpu_us": round(max(other_ns, 0) * scale)} if knows_other else {}
    return keys
