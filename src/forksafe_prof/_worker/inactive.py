"""The public names where the C module cannot be had. They accept what the real ones do, and do nothing."""

from __future__ import annotations

from forksafe_prof._base.errors import describe
from forksafe_prof._base.interruptions import raise_if_interrupted
from forksafe_prof._base.settings import is_switched_off
from forksafe_prof._worker.trace_request import TraceRequest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Self

# How the refusals end: that of module.c, and Python's own in an isolated subinterpreter.
_REFUSALS = ("in the main interpreter only", "in subinterpreters")

_reason = ""
_role: str | None = None


def public_names(error: Exception, handled: BaseException | None) -> dict[str, object]:
    """`error` is what the import of the real ones raised."""
    global _reason
    raise_if_interrupted(error, handled)
    if str(error).endswith(_REFUSALS):
        _reason = "nothing is recorded from a subinterpreter: forksafe-prof works in the main one only"
    else:
        _reason = (
            f"nothing is recorded: forksafe-prof cannot load its C module ({describe(error)}); "
            "reinstall it with this Python's pip"
        )
    names = (counter, fork_guard, instant, set_role, span, start, status, step, stop, trace)
    return {each.__name__: each for each in names}


def start() -> None:
    pass


def stop() -> None:
    pass


def set_role(name: str) -> None:
    global _role
    _role = str(name)


def status() -> dict[str, Any]:
    return {
        "state": "off",
        "connected": False,
        "role": _role,
        "job": None,
        "directory": None,
        "capture": None,
        "collectors": {},
        "flight": 0,
        "config": None,
        "settings": {},
        "problems": [{"name": "import", "message": _reason, "count": 1}],
    }


def instant(name: object) -> None:
    pass


def counter(name: object, value: object) -> None:
    pass


def step() -> None:
    pass


class span:
    def __new__(cls, name: object, /, **args: object) -> Any:
        is_bare_decorator = type(name) is type(step) and not args
        return name if is_bare_decorator else super().__new__(cls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        pass

    def __call__(self, function: Any) -> Any:
        if not callable(function) and not isinstance(function, classmethod):
            raise TypeError(f"span() can decorate only a callable, not {type(function).__name__}")
        return function

    def __copy__(self) -> Self:
        return self


class fork_guard:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *exc_info: object) -> None:
        pass


class trace(TraceRequest):
    def __enter__(self) -> Self:
        if not is_switched_off():
            self._fail(_reason)
        return self

    def __exit__(self, *exc_info: object) -> None:
        pass
