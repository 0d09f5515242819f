"""Tells an exception that is meant for the program from a failure of the code that it surfaced in.

A signal handler, another thread or a greenlet's hub can raise one in any code that the program has called,
ours too, and of any class. Where we discard a failure, such an exception must still reach the program.
In doubt it counts as a failure: to raise what the program would never have seen is the worse mistake.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum
import sys

from forksafe_prof._base.callables import CO_COROUTINE, CO_VARARGS, layers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType


def _raise() -> None:
    raise ValueError


_RAISE_OPCODE = _raise.__code__.co_code[-2:-1]  # its number differs between versions


def find_interruption(error: BaseException | None, handled: BaseException | None) -> BaseException | None:
    """`error`, or one that it has replaced, if that is meant for the program.

    `handled` is what `sys.exception()` gave before the call that failed. The program has that one already.
    """
    seen = {id(handled)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, KeyboardInterrupt):
            return error
        entries = _entries(error.__traceback__)
        if _is_from_an_earlier_call(entries):
            return None
        if _has_signal_handler([entry.tb_frame for entry in entries]) or _was_thrown_in(error, entries):
            return error
        error = error.__context__
    return None


def raise_if_interrupted(error: BaseException, handled: BaseException | None) -> None:
    if (interruption := find_interruption(error, handled)) is not None:
        raise interruption


def _entries(entry: TracebackType | None) -> list[TracebackType]:
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _is_at_raise(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_code[entry.tb_lasti : entry.tb_lasti + 1] == _RAISE_OPCODE


def _is_from_an_earlier_call(entries: list[TracebackType]) -> bool:
    """It was kept, as a future or a task keeps one, and has been raised again with its old traceback."""
    frames = set()
    for entry in entries:
        frames.add(entry.tb_frame)
        if entry.tb_frame.f_code.co_flags & CO_COROUTINE:  # the calls that we ask about await nothing
            return True
        if entry.tb_next and entry.tb_next.tb_frame not in frames and _is_at_raise(entry):
            return True
    return False


def _has_signal_handler(frames: list[FrameType]) -> bool:
    """Python calls a handler with a signal's number and the frame that it interrupts."""
    candidates = set()
    for frame in frames:
        code, variables = frame.f_code, frame.f_locals
        arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
        rest = None
        if code.co_flags & CO_VARARGS:
            rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
        for index, argument in enumerate(arguments[1:]):
            if type(arguments[index]) is int and argument is not None and argument is frame.f_back:
                return True
        # A handler may have deleted its arguments, so its code is looked for too. But not that of a function
        # with `*args` in use: a decorator's wrapper has the same code for every function that it wraps.
        if rest is None:
            candidates.add(id(code))
    return bool(candidates) and any(id(code) in candidates for code in _code_of_signal_handlers())


def _code_of_signal_handlers() -> list[object]:
    handlers = [layers(it)[-1] for it in map(_signal.getsignal, range(1, _signal.NSIG)) if callable(it)]
    return [getattr(each, "__code__", None) for it in handlers for each in (it, type(it).__call__)]


def _was_thrown_in(error: BaseException, entries: list[TracebackType]) -> bool:
    """No statement raised it, and C would not have.

    Python makes the one that a thread sends with no arguments. A greenlet's timeout or kill is no Exception.
    """
    if not entries or any(map(_is_at_raise, entries)):
        return False
    code = entries[-1].tb_frame.f_code
    if str(type(error).__module__).partition(".")[0] in sys.stdlib_module_names:
        # C raises many of these with no arguments, such as queue.Empty and asyncio.CancelledError.
        is_sent_exit = isinstance(error, SystemExit) and "exit" not in code.co_names
        if not (is_sent_exit or isinstance(error, TimeoutError)):
            return False
    elif not isinstance(error, Exception | SystemExit) and "greenlet" in sys.modules:
        return True
    is_cython = not code.co_flags and not code.co_names  # its code is empty, and nothing can be sent there
    return not error.args and not is_cython
