"""Problems that the runtime met. It never prints, logs or warns: they wait here for `status()`."""

from __future__ import annotations

from forksafe_prof._base.errors import describe
from forksafe_prof._native import core

# At most one entry for each problem name in docs/reference.md, so it cannot grow. It is used only through
# single dict operations, which need no lock.
_problems: dict[str, tuple[str, int]] = {}


def report(name: str, message: str) -> None:
    _, count = _problems.pop(name, ("", 0))
    _problems[name] = (message, count + 1)


def report_bug(where: str, error: BaseException) -> None:
    if not core.pass_on_if_sent(error):
        report("internal", f"{where}: {describe(error)}")


def resolve(name: str) -> None:
    _problems.pop(name, None)


def clear() -> None:
    global _problems
    # A new dict: on a free-threaded build, a forked child may have inherited the old one's lock held.
    _problems = {}


def recent() -> list[tuple[str, str, int]]:
    """Name, latest message and count; the oldest first."""
    return [(name, message, count) for name, (message, count) in _problems.copy().items()]
