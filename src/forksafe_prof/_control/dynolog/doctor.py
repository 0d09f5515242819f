"""What `doctor` says about KINETO_USE_DAEMON."""

import contextlib
import os

import psutil

from forksafe_prof._control.local.discovery import PythonProcess

_NAME = "KINETO_USE_DAEMON"  # torch checks only that it is set, so 0 does not turn it off
_MOST_PIDS = 8


def warnings(python_processes: list[PythonProcess]) -> list[str]:
    pids = []
    for process in python_processes:
        with contextlib.suppress(psutil.Error, OSError):
            if process.is_ours and _NAME in psutil.Process(process.pid).environ():
                pids.append(str(process.pid))
    places = ["here"] if _NAME in os.environ else []
    if pids:
        places.append(f"in worker {', '.join(pids[:_MOST_PIDS])}{', ...' if pids[_MOST_PIDS:] else ''}")
    return [
        f"{_NAME} is set {place}. With any value, torch itself hangs forked children that call sys.exit. "
        "An armed job does not need it: unset it"
        for place in places
    ]
