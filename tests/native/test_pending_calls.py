"""The monitor's pending call reaches a busy main thread, loses no signal, and makes no thread spin.

Under a tracer or profiler, 3.11 enters no function while its eval breaker is up. So there a test that calls a
function hangs if we leave the breaker up for work that the thread cannot do.
"""

import textwrap

import pytest

from tests.support import FREE_THREADED

pytestmark = pytest.mark.usefixtures("probes")

PRELUDE = """
import ctypes, operator, signal, sys, threading, forksafe_prof as fp, probes
from functools import partial
from forksafe_prof._native import core
from forksafe_prof._worker.worker import Worker

libc, works = ctypes.PyDLL(None), []
probes.precede(Worker, "work", lambda: works.append(core.is_main_thread()))

def hook(*args): return hook
def enter_a_function(): pass
def in_one_go(*calls): list(map(operator.call, calls))

def run_until_work_is_done():
    "It never lets go of the GIL."
    works.clear()
    core.call_work_by(0)
    while not works:
        enter_a_function()

def trace_this_thread():
    if sys.argv[1].startswith("set"):
        getattr(sys, sys.argv[1])(hook)

fp.start()
if sys.argv[1] == "calls":
    fp.trace("t.json", python="calls", min_call="1s").__enter__()
trace_this_thread()
"""
TRACERS = pytest.mark.parametrize("tracer", ["none", "settrace", "setprofile", "calls"])


def run(lab, tracer, body):
    return lab.run(PRELUDE + textwrap.dedent(body), tracer)


@TRACERS
def test_it_reaches_a_main_thread_that_never_lets_go_of_the_gil(lab, tracer):
    """The set-up blocks, and so may get a config thread. That has left once the main thread does the work."""
    body = """
        in_one_go(*probes.queue_work(), works.clear)
        while True not in works:
            run_until_work_is_done()
        before = probes.starts(probes.CONFIG)
        for _ in range(20):
            run_until_work_is_done()
            assert all(works)
        tell(probes.starts(probes.CONFIG) - before)
    """
    assert run(lab, tracer, body) == "0\n"


@TRACERS
def test_it_races_with_threads_that_take_turns_at_the_gil(lab, tracer):
    """The alert may come after the call has run, or just as the GIL changes hands."""
    body = """
        def take_turns():
            trace_this_thread()
            for _ in range(300):
                core.call_work_by(0)
                for _ in range(50):
                    enter_a_function()
                ctypes.CDLL(None).sched_yield()
        sys.setswitchinterval(1e-5)
        other = threading.Thread(target=take_turns)
        other.start(), take_turns(), other.join(), take_turns()
        run_until_work_is_done()
    """
    assert run(lab, tracer, body) == ""


@pytest.mark.parametrize("tracer", ["none", "setprofile"])
@pytest.mark.parametrize("order", ["signal, *call", "*call, signal"])
def test_a_signal_that_waits_beside_it_is_handled_before_the_next_line(lab, tracer, order):
    body = f"""
        handled = []
        signal.signal(signal.SIGUSR1, lambda *args: handled.append(1))
        signal, call = partial(getattr(libc, "raise"), signal.SIGUSR1.value), probes.queue_work()
        list(map(operator.call, [{order}]))
        assert handled == [1]
        run_until_work_is_done()
    """
    assert run(lab, tracer, body) == ""


@TRACERS
def test_a_signal_that_comes_during_our_work_raises_in_the_program_before_it_blocks(lab, tracer):
    body = """
        def signal_once():
            if core.is_main_thread() and signals:
                getattr(libc, "raise")(signals.pop())
                enter_a_function()
        signals, never = [signal.SIGINT.value], threading.Lock()
        never.acquire()
        calls = probes.queue_work()
        try:
            probes.precede(Worker, "work", signal_once)
            while signals:
                list(map(operator.call, calls))
            never.acquire()
        except KeyboardInterrupt:
            tell(probes.problems())
    """
    assert run(lab, tracer, body) == "{}\n"


@pytest.mark.parametrize("tracer", ["settrace", "calls"])
def test_a_call_that_waits_for_a_blocked_main_thread_leaves_other_threads_alone(lab, tracer):
    body = """
        def other():
            trace_this_thread()
            for _ in range(2):
                in_one_go(*probes.queue_work())
                enter_a_function()
        probes.on_another_thread(other)
    """
    assert run(lab, tracer, body) == ""


WHERE = {
    "a repr that we called": """
        class Shown:
            __repr__ = lambda self: str(busy())
        fp.instant(Shown())
    """,
    "a signal handler in our pending call": """
        signal.signal(signal.SIGUSR1, lambda *args: busy())
        core.call_on_main_thread(partial(getattr(libc, "raise"), signal.SIGUSR1.value))
    """,
    "another library's pending call": """
        callback = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda _: busy())
        ctypes.pythonapi.Py_AddPendingCall(callback, None)
    """,
}


@pytest.mark.parametrize("where", WHERE)
def test_a_call_that_the_main_thread_cannot_take_yet_does_not_make_it_spin(lab, where):
    body = """
        def busy():
            in_one_go(*probes.queue_work())
            enter_a_function()
            done.append(1)
            return 0
        done = []
        fp.trace("t.json", python="off").__enter__()
    """
    ending = "while not done: pass\nrun_until_work_is_done()"
    assert run(lab, "setprofile", textwrap.dedent(body) + textwrap.dedent(WHERE[where]) + ending) == ""


def test_the_work_is_done_while_a_signal_handler_stays_in_our_pending_call(lab):
    body = """
        def handler(*args):
            run_until_work_is_done()
            done.append(works[0])
        done = []
        signal.signal(signal.SIGUSR1, handler)
        core.call_on_main_thread(partial(getattr(libc, "raise"), signal.SIGUSR1.value))
        tell(*wait_for(lambda: done))
    """
    assert run(lab, "setprofile", body) == "False\n"


def test_a_thread_that_waits_for_the_gil_does_not_keep_the_monitors_lock(lab):
    """1. A call of ours waits for the lock. 2. C takes the GIL and keeps it. 3. The lock comes free."""
    body = """
        sys.setswitchinterval(1000)  # so the caller keeps the GIL until it waits
        run_until_work_is_done()
        calls, trap, waiting = probes.queue_work(), probes.Trap(probes.MONITOR), probes.Latch()
        trap.wait()
        announce = lambda: core.thread_key() == caller.ident and waiting.open()
        probes.precede(core, "describe_worker", announce)
        caller = threading.Thread(target=fp.set_role, args=["caller"])
        caller.start()
        waiting.wait()
        in_one_go(partial(libc.trap_release, 1), *calls, *calls)
        caller.join()
    """
    assert run(lab, "none", body) == ""


@pytest.mark.skipif(FREE_THREADED, reason="it sees the waits by the GIL")
def test_a_busy_main_thread_does_not_wait_again_and_again_for_a_stuck_config_thread(lab):
    """A wait lets go of the GIL, which a thread that is ready to run then gets."""
    body = """
        sys.setswitchinterval(1000)
        stuck, turns, go_on = [], [], threading.Event()
        probes.precede(Worker, "work", lambda: core.is_main_thread() or (stuck.append(1), go_on.wait()))
        probes.on_another_thread(lambda: wait_for(lambda: stuck or core.call_work_by(0)))
        def take_turns():
            while not go_on.wait(0.001):
                turns.append(1)
        threading.Thread(target=take_turns).start()
        calls = probes.queue_work()
        in_one_go(*calls)
        turns.clear()
        for _ in range(3):
            in_one_go(*calls)
        tell(len(turns))
        go_on.set()
    """
    assert run(lab, "none", body) == "0\n"
