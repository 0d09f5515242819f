"""Plots the CPU, memory and I/O figures that the capture's owner took from outside."""

from collections.abc import Iterator

from forksafe_prof._formats.sink import Sink
from forksafe_prof._spool import layout


def _readings(path: str) -> Iterator[tuple[int, ...]]:
    try:
        with open(path, "rb") as file:
            while len(data := file.read(layout.RESOURCES.size)) == layout.RESOURCES.size:
                yield layout.RESOURCES.unpack(data)
    except FileNotFoundError:
        return


def write_resources(sink: Sink, pid: int, path: str) -> int:
    """Returns when the process was last seen alive, or 0."""
    before = None
    for reading in _readings(path):
        time_ns, cpu_ns, resident, read, written = reading
        sink.counter(pid, "memory (MB)", time_ns, round(resident / 1e6, 2))
        if before and (elapsed_ns := time_ns - before[0]) > 0:
            # A counter's value holds from its time onwards, so a rate goes at the start of its interval.
            sink.counter(pid, "CPU (%)", before[0], round(100 * (cpu_ns - before[1]) / elapsed_ns, 1))
            sink.counter(pid, "read (MB/s)", before[0], round(1e3 * (read - before[3]) / elapsed_ns, 3))
            sink.counter(pid, "written (MB/s)", before[0], round(1e3 * (written - before[4]) / elapsed_ns, 3))
        before = reading
    return before[0] if before else 0
