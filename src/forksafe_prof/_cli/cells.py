"""How a report's times and places read in the terminal."""

from typing import Any

from forksafe_prof._cli import terminal
from forksafe_prof._report.findings.finding import duration
from forksafe_prof._report.frames import Function

_LONGEST = 80


def seconds(time_s: float) -> str:
    return duration(time_s * 1e9)


def time_of(role: dict[str, Any], key: str) -> tuple[float, str]:
    """The time that one of its tables covers, and words for that if it is only the end of a thinned trace."""
    if role["recent"] and key in role["recent"]["keys"]:
        return role["recent"]["time_s"], f" in {role['recent']['text']}"
    return role["time_s"], ""


def place(row: dict[str, Any]) -> str:
    text = str(Function(terminal.shorten(row["name"], _LONGEST), row["file"], row["line"]))
    source = row.get("source")
    return f"{text}: {terminal.shorten(source.expandtabs(1), _LONGEST)}" if source else text
