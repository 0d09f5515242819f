"""Shows the lifetimes of workers' children that are not Python, such as compilers."""

from collections.abc import Iterator
from typing import Any

from forksafe_prof._base.fields import Fields
from forksafe_prof._export.results import ProcessResult
from forksafe_prof._formats.sink import Sink, Track


def write_programs(
    sink: Sink,
    programs: list[Fields],
    listed: list[ProcessResult],
    made_up_ids: Iterator[int],
    is_only_file: bool,
) -> list[Fields]:
    """Writes those that belong to the listed processes, and returns them with their pids as in the events."""
    taken = {process.pid for process in listed}
    workers = {str(process.os_pid) for process in listed if process.recorded_ns}
    takes_all = is_only_file and any(process.folded for process in listed)  # their pids are no longer known
    written = []
    for program in programs:
        if takes_all or program["under"] in workers:
            pid = next(made_up_ids) if int(program["pid"]) in taken else int(program["pid"])
            taken.add(pid)
            args = {"command": program["command"], "ppid": int(program["ppid"])}
            times = int(program["start_ns"]), int(program["end_ns"])
            sink.slice(Track(pid, pid), "process", program["name"], *times, args)
            sink.name_process(pid, program["name"])
            written.append(program | {"shown_as": str(pid)})
    return written


def describe_programs(programs: list[Fields], zero_ns: int) -> list[dict[str, Any]]:
    return [
        {
            "pid": int(program.get("shown_as", program["pid"])),
            "os_pid": int(program["pid"]),
            "ppid": int(program["ppid"]),
            "name": program["name"],
            "command": program["command"],
            "start_us": (int(program["start_ns"]) - zero_ns) / 1000,
            "end_us": (int(program["end_ns"]) - zero_ns) / 1000,
            **({"cpu_us": int(program["cpu_ns"]) / 1000} if "cpu_ns" in program else {}),
        }
        for program in programs
    ]
