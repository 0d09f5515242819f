"""What to say when a command finds no worker."""

from collections.abc import Collection

from forksafe_prof._base.fields import Fields
from forksafe_prof._cli.terminal import printable, shorten
from forksafe_prof._control.local.discovery import PythonProcess

_MOST_LINES = 8
_HOW_TO_ARM = (
    "To arm a job, add `import forksafe_prof.auto` to it, or start it with FSPROF=1.\n"
    "To capture one from start to end, use `fsprof run -- COMMAND`."
)


def no_workers(directory: str, python_processes: list[PythonProcess], asked: Collection[int] = ()) -> str:
    python_processes = sorted(
        python_processes, key=lambda process: (process.pid not in asked, -process.start_ns)
    )
    lines = [f"no armed process found in FSPROF_DIR {directory}."]
    if elsewhere := [process for process in python_processes if process.directory and not process.is_ours]:
        lines.append("These are armed with another FSPROF_DIR; set the same one here:")
        lines += _listed(
            [f"{process.pid}  FSPROF_DIR={process.directory}  {process.command}" for process in elsewhere]
        )
    if unarmed := [process for process in python_processes if not process.directory]:
        lines.append("These Python processes are not armed:")
        lines += _listed([f"{process.pid}  {process.command}" for process in unarmed])
    return "\n".join([*lines, _HOW_TO_ARM])


def all_excluded(filters: str, workers: list[Fields], unarmed: list[PythonProcess]) -> str:
    lines = [f"no armed process matches {filters}."]
    lines += [
        f"{process.pid} is a Python process, but is not armed here.\n{_HOW_TO_ARM}" for process in unarmed
    ]
    lines.append("The armed processes are these (`fsprof ps` shows all):")
    workers = sorted(workers, key=lambda worker: int(worker["pid"]))
    lines += _listed([f"{w['pid']}  job {w.get('job', '?')}  role {w.get('role', '?')}" for w in workers])
    return "\n".join(lines)


def _listed(items: list[str]) -> list[str]:
    lines = [f"  {shorten(printable(item), 160)}" for item in items[:_MOST_LINES]]
    return lines + ([f"  ... and {len(items) - _MOST_LINES} more"] if len(items) > _MOST_LINES else [])
