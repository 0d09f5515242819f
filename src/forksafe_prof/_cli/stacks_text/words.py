"""What the text of threads and that of ranks have in common."""

import os

from forksafe_prof._base.units import SECOND_NS, format_duration
from forksafe_prof._cli import terminal
from forksafe_prof._report.live.places import StackData


def name_pid(worker: StackData) -> str:
    host = "" if worker["host"] == os.uname().nodename else f"{worker['host']} "
    return f"{host}pid {worker['pid']}"


def show_source(text: str | None) -> str:
    return "(the file has changed since the process started)" if text is None else terminal.shorten(text, 120)


def format_age(seconds: float) -> str:
    return format_duration(round(seconds * SECOND_NS)) if seconds < 120 else f"{seconds / 60:.0f} min"
