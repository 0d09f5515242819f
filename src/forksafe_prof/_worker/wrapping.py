"""Observes calls to other libraries' functions, unseen by tracebacks, warnings and Dynamo."""

from __future__ import annotations

from forksafe_prof._base import diagnostics
from forksafe_prof._native import core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Observer = Callable[..., object]

# In an observer, sys._getframe(CALLER_DEPTH) is the frame that called the wrapped function.
CALLER_DEPTH = 2


def stand_in_attributes(stand_in: object) -> dict[str, object]:
    """Dynamo traces `stand_in` in place of a callable with these, as for torch.jit.script_if_tracing."""
    return {"__script_if_tracing_wrapper": True, "__original_fn": stand_in}


def do_nothing(*args: object, **kwargs: object) -> None:
    pass


def wrap(function: Any, before: Observer | None = None, after: Observer | None = None) -> Any:
    """`before` gets the positional arguments. `after` gets what `before` returned, and the result or None."""
    wrapper = core.Wrapper(function, _reporting(before), _reporting(after))
    attributes = vars(wrapper)
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        attributes[name] = getattr(function or do_nothing, name, None)
    attributes["__wrapped__"] = function or do_nothing
    # Dynamo can trace only a Python function, so it sees any other as a call that does nothing.
    attributes |= stand_in_attributes(function if hasattr(function, "__code__") else do_nothing)
    return wrapper


def patch(owner: object, name: str, before: Observer | None = None, after: Observer | None = None) -> None:
    original = vars(owner)[name]
    if isinstance(original, staticmethod):
        setattr(owner, name, staticmethod(wrap(original.__func__, before, after)))
    else:
        setattr(owner, name, wrap(original, before, after))


def _reporting(observer: Observer | None) -> Observer | None:
    """An error in an observer goes to `status()`, and never to the program."""

    def observe(*args: object) -> object:
        try:
            return observer(*args) if observer else None
        except Exception as error:
            diagnostics.report_bug(getattr(observer, "__name__", "an observer"), error)
            return None

    return observe if observer else None
