"""Plots the readings of a process's memory."""

from forksafe_prof._export.resources import readings
from forksafe_prof._formats import conventions
from forksafe_prof._formats.sink import Sink
from forksafe_prof._spool import layout


def write_memory(sink: Sink, pid: int, path: str) -> None:
    def write(name: str, time_ns: int, size: int) -> None:
        sink.counter(pid, name, time_ns, round(size / 1e6, 2))

    # Of a run of equal readings, the first and the last say it all.
    held: dict[str, tuple[int, int, bool]] = {}  # the time, the size, and whether it is written
    for time_ns, anonymous, faulted, resident, private, proportional in readings(path, layout.MEMORY):
        for name, size in ((conventions.ANONYMOUS, anonymous), (conventions.FAULTED, faulted)):
            held_ns, held_size, is_written = held.get(name, (0, -1, True))
            if size != held_size:
                if not is_written:
                    write(name, held_ns, held_size)
                write(name, time_ns, size)
            held[name] = time_ns, size, size != held_size
        if resident:
            write(conventions.RESIDENT, time_ns, resident)
            write(conventions.PRIVATE, time_ns, private)
        if proportional:
            write(conventions.PROPORTIONAL, time_ns, proportional)
    for name, (held_ns, held_size, is_written) in held.items():
        if not is_written:
            write(name, held_ns, held_size)
