"""The program's objects as arguments of spans and marks: their methods, and their release."""

import textwrap

import pytest

# `attempts(action)` gives what each mark raises when it is given an object whose methods call `action`.
MARKS = """
import functools, os, signal, sys, threading, forksafe_prof as fp

def enter(span):
    with span: pass

def attempts(action):
    def having(method): return type("Value", (), {method: lambda self: action()})()
    marks = (
        lambda: enter(fp.span("name", value=having("__repr__"))),
        lambda: enter(fp.span("name", value=[having("__repr__")])),
        lambda: enter(fp.span(having("__str__"))),
        lambda: fp.instant(having("__str__")),
        lambda: fp.counter("name", having("__float__")),
        lambda: fp.counter("name", having("__index__")),
    )
    raised = set()
    for mark in marks:
        try: raised.add(mark())
        except BaseException as error: raised.add(type(error).__name__)
    return raised

def signalled(): signal.raise_signal(signal.SIGUSR1)
fp.trace("t.json", python="off").__enter__()
"""


def run(lab, body):
    return lab.run(MARKS + textwrap.dedent(body)).splitlines()


def test_a_signal_is_handled_while_an_arguments_method_runs(lab):
    body = """
        order = []
        signal.signal(signal.SIGUSR1, lambda *args: order.append("handler"))
        tell(attempts(lambda: (signalled(), order.append("method"), "1")[-1]))
        tell(order == ["handler", "method"] * 6)
    """
    assert run(lab, body) == ["{None}", "True"]


def test_what_any_kind_of_signal_handler_raises_there_reaches_the_program(lab):
    body = """
        def fail(): raise TimeoutError("late")
        def plain(number, frame): fail()
        def deleting(number, frame):
            del number, frame
            fail()
        def once(*args):
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            fail()
        class Timer:
            def __call__(self, *unused):
                del unused
                fail()
            def method(self, _, __): fail()
        handlers = [plain, deleting, once, Timer(), Timer().method, fp.span(plain)]
        handlers += [functools.partial(deleting), lambda *args: sys.exit(3), signal.default_int_handler]
        for handler in handlers:
            tell(*attempts(lambda: (signal.signal(signal.SIGUSR1, handler), signalled())))

        def converting():
            try: signalled()
            except Exception: raise ValueError("no text") from None
        signal.signal(signal.SIGUSR1, plain)
        tell(*attempts(converting))

        def raising_again():
            try: list(signalled() for _ in "1")
            except Exception as error: raise error
        tell(*attempts(raising_again))
    """
    assert run(lab, body) == ["TimeoutError"] * 7 + ["SystemExit", "KeyboardInterrupt"] + ["TimeoutError"] * 2


def test_an_exception_that_a_thread_sends_there_reaches_the_program(lab):
    body = """
        import ctypes
        class Own(Exception): pass
        def sent(kind):
            me = ctypes.c_ulong(threading.get_ident())
            ctypes.pythonapi.PyThreadState_SetAsyncExc(me, ctypes.py_object(kind))
            while True: len("")
        for kind in (TimeoutError, SystemExit, Own): tell(*attempts(lambda: sent(kind)))
    """
    assert run(lab, body) == ["TimeoutError", "SystemExit", "Own"]


def test_a_methods_own_failure_never_reaches_the_program(lab):
    body = """
        def handler(number, frame): raise TimeoutError
        def raising(error): raise error
        def endless(): endless()
        signal.signal(signal.SIGUSR1, fp.span(handler))  # the same wrapper as the last action has
        errors = (TimeoutError, BaseException, GeneratorExit, SystemExit)
        actions = [functools.partial(raising, error) for error in errors]
        actions += [lambda: 1 / 0, lambda: sys.exit(5), lambda: next(iter(())), object, endless]
        actions += [fp.span(lambda: 1 / 0)]
        tell(*set().union(*map(attempts, actions)))
        try: signalled()
        except TimeoutError: tell(*set().union(*map(attempts, actions)))  # it is now each failure's context
    """
    assert run(lab, body) == ["None", "None"]


def test_nor_does_a_failure_that_has_no_arguments_and_no_raise_statement(lab):
    body = """
        import asyncio, queue
        cancelled = asyncio.new_event_loop().create_future()
        cancelled.cancel()
        class Own(Exception): pass
        def converted():
            try: queue.SimpleQueue().get_nowait()
            except queue.Empty: raise ValueError("no text")
        def with_another_traceback():
            try: 1 / 0
            except Exception as error: raise Own().with_traceback(error.__traceback__)
        def in_closing():
            def generator():
                try: yield
                finally: 1 / 0
            next(started := generator()), started.close()
        def asserting():
            try: assert False
            except AssertionError: raise
            finally: len("")
        actions = [queue.SimpleQueue().get_nowait, cancelled.result, lambda: sys.exit()]
        for action in (*actions, converted, with_another_traceback, in_closing, asserting):
            tell(*attempts(action))
    """
    assert run(lab, body) == ["None"] * 7


def test_nor_does_an_earlier_interruption_that_the_object_has_kept(lab):
    body = """
        import asyncio, concurrent.futures
        def handler(number, frame): raise TimeoutError("late")
        signal.signal(signal.SIGUSR1, handler)
        def replacing_ctrl_c():
            try: raise KeyboardInterrupt
            finally: 1 / 0
        futures = []
        for failing in (signalled, replacing_ctrl_c):
            futures.append(concurrent.futures.Future())
            try: failing()
            except Exception as error: futures[-1].set_exception(error)
        async def task(): signalled()
        loop = asyncio.new_event_loop()
        futures.append(loop.create_task(task()))
        loop.run_until_complete(asyncio.wait(futures[-1:]))
        for future in futures: tell(*attempts(future.result))
    """
    assert run(lab, body) == ["None"] * 3


LINKS = {
    "an argument": "fp.span('name', previous=last)",
    "the name": "fp.span(last)",
    "a bound method": "fp.span('name', previous=last).__exit__",
    "a list": "fp.span('name', previous=[last])",
    "a decorator's argument": "fp.span('name', previous=last)(len)",
}


@pytest.mark.parametrize("link", LINKS)
def test_a_long_chain_of_spans_is_freed_on_a_small_stack(lab, link):
    program = f"""
        import threading, weakref, forksafe_prof as fp
        class First: pass
        def free_a_chain():
            last = First()
            first = weakref.ref(last)
            for _ in range(20_000): last = {LINKS[link]}
            del last
            tell(first())
        threading.stack_size(256 * 1024)
        threading.Thread(target=free_a_chain).start()
    """
    assert lab.run(program) == "None\n"


def test_a_long_chain_of_native_wrappers_is_freed(lab):
    program = """
        import threading
        from forksafe_prof._native import core
        def free_a_chain():
            last = None
            for _ in range(200_000): last = core.Wrapper(last)
        threading.stack_size(1024 * 1024)
        threading.Thread(target=free_a_chain).start()
    """
    assert lab.run(program) == ""
