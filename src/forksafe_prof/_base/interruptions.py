"""Tells an exception that is meant for the program from a failure of the code that it surfaced in.

A signal handler, another thread or a greenlet's hub can raise one in any code that the program has called,
ours too, and of any class. Where we discard a failure, such an exception must still reach the program.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum

from forksafe_prof._base.callables import CO_VARARGS, layers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType


def _raise() -> None:
    raise ValueError


_RAISE_OPCODE = _raise.__code__.co_code[-2:-1]  # its number differs between versions
_RAISED_BARE_BY_C = (MemoryError, StopIteration, NotImplementedError)


def find_interruption(error: BaseException | None, handled: BaseException | None) -> BaseException | None:
    """`error`, or one that it has replaced, if that is meant for the program.

    `handled` is what `sys.exception()` gave before the call that failed. The program has that one already.
    """
    seen = {id(handled)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        entries = _entries(error.__traceback__)
        if (
            isinstance(error, KeyboardInterrupt)
            or _has_signal_handler([entry.tb_frame for entry in entries])
            or (entries and _was_thrown_in(error, entries[-1]))
        ):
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


def _was_thrown_in(error: BaseException, origin: TracebackType) -> bool:
    """No statement raised it, and C would not have.

    Python makes the one that a thread sends with no arguments. A greenlet's timeout or kill is no Exception.
    """
    code = origin.tb_frame.f_code
    if code.co_code[origin.tb_lasti : origin.tb_lasti + 1] == _RAISE_OPCODE:
        return False
    if not isinstance(error, Exception | SystemExit):
        return True
    if not code.co_flags and not code.co_names:  # the empty code of a Cython frame, where nothing can be sent
        return False
    return not error.args and not isinstance(error, _RAISED_BARE_BY_C)
