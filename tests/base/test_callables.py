"""Our own answers about a callable are those of `inspect` and `functools`."""

import asyncio
import functools
import inspect
import sys
import types
from unittest import mock

import pytest

import forksafe_prof
from forksafe_prof._base import callables


def plain(first: int = 0) -> str:
    """Its text."""


def generator(first=0):
    yield


async def coroutine(first=0):
    pass


async def async_generator(first=0):
    yield


def forms(function):
    method = types.MethodType(function, object())
    owner = type("Owner", (), {"partial": functools.partialmethod(function), "__call__": function})
    yield from (function, method, functools.partial(function), functools.partial(method))
    yield from (types.MethodType(functools.partial(function), object()), owner, owner(), owner().partial)
    if sys.version_info >= (3, 13):
        yield owner.partial


EXAMPLES = [form for each in (plain, generator, coroutine, async_generator) for form in forms(each)]
EXAMPLES += [len, str.join, mock.Mock(), mock.MagicMock(), mock.AsyncMock(), functools.cache(plain)]
if sys.version_info >= (3, 12):
    marked = inspect.markcoroutinefunction(lambda: coroutine())
    EXAMPLES += [marked, functools.partial(marked)]


def kinds(function):
    tests = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    return [test(function) for test in tests]


def test_a_decorated_callable_is_of_the_kind_that_inspect_finds_in_the_plain_one():
    for example in EXAMPLES:
        assert kinds(forksafe_prof.span("name")(example)) == kinds(example), example


def test_a_wrapper_gets_what_functools_would_give_it():
    names = (*functools.WRAPPER_ASSIGNMENTS, "__annotations__", "__dict__")
    for example in EXAMPLES:
        ours, theirs = (
            update(lambda: None, example) for update in (callables.update_wrapper, functools.update_wrapper)
        )
        assert [getattr(ours, name) for name in names] == [getattr(theirs, name) for name in names], example


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are computed at the definition")
def test_decorating_does_not_compute_annotations():
    @forksafe_prof.span
    def function(first: Later):  # noqa: F821
        pass

    class Later:
        pass

    assert function.__annotations__ == {"first": Later}


def test_a_generator_that_was_made_awaitable_stays_so():
    @forksafe_prof.span
    @types.coroutine
    def pause():
        yield
        return "done"

    async def main():
        return await pause()

    assert asyncio.run(main()) == "done"
