"""`--python calls` in programs that use the interpreter in rarer ways."""

import sys

import pytest

from tests.programs import AWAIT_WORK
from tests.worker.collectors.calls.support import EVERY_CALL, calls, tree_of
from tests.worker.collectors.calls.test_neighbours import HAS_MONITORING, compare, state

# What Cython does around a function that was compiled with profile=True: events, but no frame.
FRAMELESS_EVENTS = """
        import ctypes, sys
        from ctypes import c_int, c_void_p, py_object, pythonapi as api
        code = compile("", "compiled.pyx", "exec")
        if sys.version_info >= (3, 13):
            states, version = ctypes.create_string_buffer(4), ctypes.c_uint64()
            api.PyMonitoring_EnterScope(states, ctypes.byref(version), b"\\0\\2", ctypes.c_ssize_t(2))
            enter = api._PyMonitoring_FirePyStartEvent, (states, py_object(code), 0)
            second = ctypes.byref(states, 2)
            leave = api._PyMonitoring_FirePyReturnEvent, (second, py_object(code), 0, py_object(1))
        else:
            api.PyThreadState_Get.restype, api.PyFrame_New.restype = c_void_p, py_object
            thread = api.PyThreadState_Get()
            frame = api.PyFrame_New(c_void_p(thread), py_object(code), py_object({}), None)
            kind = ctypes.PYFUNCTYPE(c_int, c_void_p, py_object, c_int, c_void_p)
            hook = kind(c_void_p.from_address(thread + 64).value)  # c_profilefunc
            enter, leave = (hook, (None, frame, 0, None)), (hook, (None, frame, 3, None))
"""


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="there C code cannot send us events")
def test_events_from_compiled_code_neither_crash_nor_cut_its_caller(lab):
    trace = lab.record(
        FRAMELESS_EVENTS
        + """
        import _thread, collections, itertools, operator
        def leaf(): pass
        def work():
            leaf(); enter[0](*enter[1]); leaf(); leave[0](*leave[1]); leaf()
        work()
        done = _thread.allocate_lock()
        done.acquire()
        steps = [(function, *args) for function, args in (enter, leave)] + [(done.release,)]
        _thread.start_new_thread(collections.deque, (itertools.starmap(operator.call, steps),))
        done.acquire()
        """,
        *EVERY_CALL,
    )
    assert tree_of(trace, "work") == "leaf leaf leaf"


def test_an_exception_that_waits_for_a_blocked_thread_does_not_stop_the_others(lab):
    output, _ = compare(
        lab,
        """
        import ctypes, operator, threading
        gate, ready = threading.Lock(), threading.Lock()
        gate.acquire(); ready.acquire()
        def blocked():
            try:
                list(map(operator.call, (ready.release, gate.acquire)))
                while True: pass
            except KeyError: tell("raised")
        def release(): gate.release()
        thread = threading.Thread(target=blocked)
        thread.start(); ready.acquire()
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(KeyError))
        release(); thread.join()
        """,
    )
    assert output == "raised\n"


def test_a_new_thread_that_outlives_the_capture_has_its_name(lab):
    lab.run("""
        import threading, forksafe_prof as fp
        ready = threading.Event()
        def serve(): ready.set(); threading.Event().wait()
        with fp.trace("t.json", python="calls", min_call=0):
            threading.Thread(target=serve, name="server", daemon=True).start()
            ready.wait()
    """)
    trace = lab.trace("t.json")
    assert [trace.track_name(event) for event in calls(trace, name="serve")] == ["server calls"]


@pytest.mark.skipif(HAS_MONITORING, reason="only 3.11 has one hook for all profilers")
def test_a_hook_lost_just_before_the_end_is_reported(lab):
    lab.run(f"""{AWAIT_WORK}
        import sys, forksafe_prof as fp
        with fp.trace("t.json", python="calls", min_call=0):
            await_work(5)  # by now its polls are far apart
            sys.setprofile(None)
    """)
    trace = lab.trace("t.json")
    assert "profile hook" in state(trace)


@pytest.mark.skipif(not HAS_MONITORING, reason="sys.monitoring came with 3.12")
@pytest.mark.parametrize("free", ["monitoring.free_tool_id", "functools.partial(monitoring.free_tool_id)"])
def test_a_program_that_frees_every_tool_number_keeps_the_one_that_it_takes(lab, free):
    lab.run(f"""
        import functools, forksafe_prof as fp
        from sys import monitoring
        heard = []
        def work(): pass
        with fp.trace("t.json", python="calls"):
            for tool in range(6): {free}(tool)
            monitoring.use_tool_id(4, "host")
            assert monitoring.get_events(4) == 0
            monitoring.register_callback(4, monitoring.events.PY_START, lambda code, _: heard.append(code))
            monitoring.set_events(4, monitoring.events.PY_START)
        work()
        assert monitoring.get_tool(4) == "host" and work.__code__ in heard
    """)
    assert "sys.monitoring" in state(lab.trace("t.json"))


def test_a_child_of_a_fork_from_c_has_one_row_for_its_thread(lab):
    trace = lab.record(
        f"""{AWAIT_WORK}
        import ctypes, os, forksafe_prof as fp
        def leaf(): pass
        def child():
            with fp.span("wakes us"): pass
            await_work(2)
            leaf(); os._exit(0)
        if not ctypes.PyDLL(None).fork(): child()
        os.wait()
        """,
        *EVERY_CALL,
    )
    (leaf,), (child,) = calls(trace, name="leaf"), calls(trace, name="child")
    assert child["tid"] == leaf["tid"] and trace.processes[leaf["pid"]]["collectors"]["python"] == "ok"


@pytest.mark.parametrize("mode", ["calls", "sample"])
def test_a_finalizer_may_wait_while_the_program_lists_its_threads_frames(lab, mode):
    """On 3.11.7 it runs with the list of threads locked. Making each frame object may start it.

    Our work is done on the main thread, unless the config thread gets to it first. That one has to wait for
    the list, and must leave the GIL to the finalizer meanwhile."""
    lab.run(f"""{AWAIT_WORK}
        import gc, sys, threading, forksafe_prof as fp
        from forksafe_prof._native import core
        def config_thread_waits():
            if key := core.work_thread_key():
                sightings.append(key)
            return len(sightings) >= 5
        sightings = []
        class Slow:
            def __del__(self):
                await_work(2, unless=config_thread_waits)
        def sleeper(): ready.release(); never.acquire()
        ready, never = threading.Semaphore(0), threading.Semaphore(0)
        for _ in range(30):
            threading.Thread(target=sleeper, daemon=True).start(); ready.acquire()
        with fp.trace("t.json", python="{mode}", rate=4):
            gc.collect()
            cycle = Slow(); cycle.me = cycle; del cycle
            gc.set_threshold(15)
            sys._current_frames()
            gc.set_threshold(700); gc.collect()
    """)


@pytest.mark.skipif(not HAS_MONITORING, reason="sys.monitoring came with 3.12")
def test_a_tool_number_that_was_taken_from_us_unseen_stays_the_programs(lab):
    lab.run("""
        import functools, operator, forksafe_prof as fp
        from sys import monitoring
        with fp.trace("t.json", python="calls"):
            free = functools.partial(monitoring.free_tool_id, 4)
            list(map(operator.call, (free, functools.partial(monitoring.use_tool_id, 4, "host"))))
        assert monitoring.get_tool(4) == "host"
    """)
    assert "sys.monitoring" in state(lab.trace("t.json"))
