"""What the host records itself. The calls are native; this adds `span` as a decorator."""

from __future__ import annotations

from forksafe_prof._fork.hooks import fork_guard
from forksafe_prof._native.core import counter, instant, set_decorator, span, step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import AsyncGenerator, Callable, Generator
    from typing import Any

__all__ = ["counter", "instant", "span", "step"]


def _decorate(template: span, function: Any) -> Any:
    # Imported here, so that only programs which decorate pay for them.
    # Guarded, since a child that is forked halfway through an import hangs when it imports that module.
    with fork_guard():
        import functools
        import inspect

    if isinstance(function, staticmethod | classmethod):
        return type(function)(_decorate(template, function.__func__))
    if not callable(function):
        raise TypeError(f"span() can decorate only a callable, not {type(function).__name__}")
    fresh = template.__copy__  # calls can overlap, and each needs a span of its own

    def call(*args: Any, **kwargs: Any) -> Any:
        with fresh():
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with fresh():
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with fresh():
            return (yield from function(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with fresh():
            inner = function(*args, **kwargs)
            advance = inner.asend(None)
            while True:
                try:
                    item = await advance
                except StopAsyncIteration:
                    return
                try:
                    advance = inner.asend((yield item))
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    advance = inner.athrow(error)

    wrapper: Callable[..., Any] = call
    if inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    return functools.wraps(function)(wrapper)


set_decorator(_decorate)
