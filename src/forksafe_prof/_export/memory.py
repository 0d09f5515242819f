"""Plots the readings of a process's memory."""

from forksafe_prof._export.resources import Counters, readings
from forksafe_prof._formats import conventions
from forksafe_prof._formats.sink import Sink
from forksafe_prof._spool import layout


def write_memory(sink: Sink, pid: int, path: str) -> None:
    def write(name: str, time_ns: int, size: int) -> None:
        sink.counter(pid, name, time_ns, round(size / 1e6, 2))

    frequent = Counters(sink, pid)
    for time_ns, anonymous, faulted, resident, private, proportional in readings(path, layout.MEMORY):
        frequent.add(conventions.ANONYMOUS, time_ns, round(anonymous / 1e6, 2))
        frequent.add(conventions.FAULTED, time_ns, round(faulted / 1e6, 2))
        if resident:
            write(conventions.RESIDENT, time_ns, resident)
            write(conventions.PRIVATE, time_ns, private)
        if proportional:
            write(conventions.PROPORTIONAL, time_ns, proportional)
    frequent.close()
