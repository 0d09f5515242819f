"""What `inspect` and `functools` would say of a callable, without importing them."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Flags of a code object, as `inspect` documents them.
CO_VARARGS = 0x4
CO_GENERATOR = 0x20
CO_COROUTINE = 0x80
CO_ITERABLE_COROUTINE = 0x100
CO_ASYNC_GENERATOR = 0x200

# From 3.14, annotations are computed on first use, and may name something that does not exist yet.
_ANNOTATIONS = "__annotate__" if sys.version_info >= (3, 14) else "__annotations__"
_COPIED = ("__module__", "__name__", "__qualname__", "__doc__", _ANNOTATIONS, "__type_params__")

_Method = type((lambda self: None).__get__(0))


def layers(function: Any) -> list[Any]:
    """The callable, and then what it calls if it is a bound method or a partial, down to one that is not."""
    # Where functools is not loaded, no partial can have been made.
    partial = getattr(sys.modules.get("functools"), "partial", ())
    found = [function]
    while isinstance(function, (_Method, partial)):
        function = function.__func__ if isinstance(function, _Method) else function.func
        found.append(function)
    return found


def code_flags(function: Any) -> int:
    """Those of the code that a call runs; 0 if it has none."""
    found = layers(function)
    if any(type(getattr(layer, "_is_coroutine_marker", None)) is object for layer in found):
        return CO_COROUTINE  # inspect.markcoroutinefunction() has marked it
    # A class's partialmethod is a plain function that leads to the real one.
    if hasattr(method := getattr(found[-1], "__partialmethod__", None), "func"):
        return code_flags(method.func)  # type: ignore[union-attr]
    flags = getattr(getattr(found[-1], "__code__", None), "co_flags", 0)
    return flags if isinstance(flags, int) else 0


def update_wrapper(wrapper: Any, function: Any) -> Any:
    """As `functools.update_wrapper`."""
    for name in _COPIED:
        if hasattr(function, name):
            setattr(wrapper, name, getattr(function, name))
    vars(wrapper).update(getattr(function, "__dict__", {}))
    wrapper.__wrapped__ = function
    return wrapper
