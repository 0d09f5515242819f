"""The runtime reaches into the interpreter. None of that may show in what the program's own code does."""

import sys
import textwrap

import pytest

from tests.support import FREE_THREADED

pytestmark = pytest.mark.usefixtures("probes")

# The body runs under a capture that samples as often as it can.
RECORDING = """
import forksafe_prof as fp, probes
from forksafe_prof._worker.fork.hooks import protocol

def spin_until_sampled():
    probes.await_callbacks(probes.SAMPLER)

capture = fp.trace("t.json", rate=10_000).__enter__()
"""


def source(body):
    return RECORDING + textwrap.dedent(body) + "\ncapture.__exit__()"


def run(lab, body):
    return lab.run(source(body))


@pytest.mark.timeout(0)
def test_tracemalloc_can_be_stopped_while_our_threads_come_and_go(lab):
    body = """
        import tracemalloc
        def swap():
            for _ in range(50):
                tracemalloc.start()
                starts = probes.starts(probes.CONFIG)
                while probes.starts(probes.CONFIG) == starts:
                    probes.core.call_work_by(0)
                    sum(range(20_000))
                tracemalloc.stop()
                tell()
        probes.on_another_thread(swap)
    """
    assert lab.run_long(source(body), beats=50) == ""


@pytest.mark.skipif(not FREE_THREADED, reason="with a GIL, a stall of 100 ms rightly ends the wait")
def test_tracemalloc_swaps_the_allocators_only_while_the_config_thread_is_outside(lab):
    program = """
        from tracemalloc import is_tracing, start, stop
        import threading, time, forksafe_prof.auto, probes
        def work():
            seen.append(is_tracing())
            swapper.start()
            end = time.monotonic() + 0.3  # the chance for a swap to come too early
            while is_tracing() == seen[0] and time.monotonic() < end: pass
            seen.append(is_tracing())
        for swap in (start, stop):
            seen, swapper = [], threading.Thread(target=swap)
            probes.in_work(work, probes.CONFIG)
            swapper.join()
            tell(swap, *seen, is_tracing())
    """
    assert lab.run(program).splitlines() == [
        "<built-in function start> False False True",
        "<built-in function stop> True True False",
    ]


def test_a_second_copy_of_tracemalloc_gets_the_same_guarded_functions(lab):
    program = """
        import ctypes, sys, _tracemalloc
        def code_of(function):
            ctypes.pythonapi.PyCFunction_GetFunction.restype = ctypes.c_void_p
            return ctypes.pythonapi.PyCFunction_GetFunction(ctypes.py_object(function))
        plain = code_of(_tracemalloc.stop)
        import forksafe_prof
        del sys.modules["_tracemalloc"]
        import _tracemalloc as second
        tell(second.stop is _tracemalloc.stop, code_of(second.stop) == code_of(_tracemalloc.stop) != plain)
    """
    assert lab.run(program) == "False True\n"


def test_our_work_is_done_in_a_child_forked_inside_tracemalloc_start(lab):
    program = """
        import os, tracemalloc, forksafe_prof.auto, probes
        class Forking:
            def __index__(self):
                global pid
                pid = os.fork()
                return 1
        tracemalloc.start(Forking())
        probes.reap(pid or probes.finish_child(probes.in_work, bool, probes.CONFIG))
    """
    assert lab.run(program) == ""


def test_a_sampled_function_releases_its_locals_when_it_returns(lab):
    body = """
        import weakref
        class Resource: pass
        def use():
            resource = Resource()
            spin_until_sampled()
            return weakref.ref(resource)
        for _ in range(50):
            assert use()() is None
    """
    assert run(lab, body) == ""


def test_the_programs_profiler_and_mocks_see_nothing_of_our_threads_or_hooks(lab):
    body = """
        import cProfile, os
        from unittest import mock
        from forksafe_prof._worker.worker import Worker
        works = []
        probes.precede(Worker, "work", lambda: works.append(1))
        with mock.patch("os.lstat") as lstat, cProfile.Profile() as profile:
            os.waitpid(os.fork() or os._exit(0), 0)
            works.clear()
            while len(works) < 2:
                probes.core.call_work_by(0)
        assert not lstat.called
        tell([e.code for e in profile.getstats() if "/forksafe_prof/" in getattr(e.code, "co_filename", "")])
    """
    assert run(lab, body) == "[]\n"


def test_the_programs_allocations_count_towards_a_collection_while_our_code_waits(lab):
    lab.run("""
        import gc, threading
        from forksafe_prof._native import core
        gc.set_threshold(1_000_000)
        inside, done = threading.Event(), threading.Event()
        thread = threading.Thread(target=core.shielded(lambda: (inside.set(), done.wait())))
        thread.start()
        inside.wait()
        kept = [[] for _ in range(20_000)]
        done.set()
        thread.join()
        assert gc.get_count()[0] > 19_000
    """)


def test_a_guard_whose_exit_was_never_called_is_released_with_its_object(lab):
    body = """
        guard = fp.fork_guard()
        guard.__enter__()
        from forksafe_prof._native import core
        assert core.thread_key() in protocol.guard._readers
        del guard
        assert core.thread_key() not in protocol.guard._readers
    """
    assert run(lab, body) == ""


def test_threads_restart_after_a_fork_at_the_recursion_limit(lab):
    body = """
        import os
        def fork_at_the_limit():
            try:
                return fork_at_the_limit()
            except RecursionError:
                return os.fork() or os._exit(0)
        os.waitpid(fork_at_the_limit(), 0)
        spin_until_sampled()
    """
    assert run(lab, body) == ""


# As a C library's thread does, with no GIL, while it makes its thread state.
THREAD_LIST_LIBRARY = """
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#include <internal/pycore_runtime.h>
#include <semaphore.h>
static sem_t is_held;
static void *hold(void *unused) {
    PyMutex_Lock(&_PyRuntime.interpreters.mutex);
    sem_post(&is_held);
    usleep(20000); /* Python hands a lock straight to one that has waited for over 1 ms */
    PyMutex_Unlock(&_PyRuntime.interpreters.mutex);
    return NULL;
}
PyObject *call_while_held(PyObject *function) {
    pthread_t thread;
    sem_init(&is_held, 0, 0);
    pthread_create(&thread, NULL, hold, NULL);
    pthread_detach(thread);
    sem_wait(&is_held);
    return PyObject_CallNoArgs(function);
}
"""


@pytest.mark.skipif(
    sys.version_info < (3, 13) or FREE_THREADED, reason="the deadlock needs PyMutex and a GIL"
)
def test_waiting_for_the_list_of_threads_keeps_the_gil(lab):
    """Else we get the list's lock without the GIL, while a thread that has the GIL waits for that lock."""
    lab.compile_library(THREAD_LIST_LIBRARY)
    program = """
        import ctypes, sys, threading
        from forksafe_prof._native import core
        import forksafe_prof as fp
        library, done = ctypes.PyDLL("./library.so"), threading.Event()
        def use_the_list():
            while not done.is_set():
                sys._current_frames()
        threading.Thread(target=use_the_list).start()
        for _ in range(5):
            with fp.trace("t.json", python="calls"):
                library.call_while_held(ctypes.py_object(core.stop_calls))  # which takes that lock
        done.set()
    """
    assert lab.run(program) == ""


ATFORK_LIBRARY = """
#include <pthread.h>
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
void install(void) { pthread_atfork(lock, unlock, unlock); }
void use(void) { lock(); unlock(); }
"""


@pytest.mark.skipif(FREE_THREADED, reason="the deadlock needs a GIL")
@pytest.mark.timeout(0)
def test_a_fork_from_c_keeps_the_gil_while_another_librarys_handler_holds_its_lock(lab):
    lab.compile_library(ATFORK_LIBRARY)
    body = """
        import ctypes, os, subprocess, threading
        library, done = ctypes.PyDLL("./library.so"), threading.Event()
        library.install()
        def use():
            while not done.wait(0.0002):
                library.use()
        threading.Thread(target=use).start()
        for _ in range(300):
            subprocess.run(["true"], group=os.getgid(), env={})  # fork(), with the GIL and no Python hooks
            tell()
        done.set()
    """
    assert lab.run_long(source(body), beats=300) == ""


def test_a_child_forked_by_a_signal_handler_inside_our_pending_call_comes_to_life(lab):
    """Python runs no pending call inside another, and a child is launched by one."""
    body = """
        import os, signal
        from forksafe_prof._native import core
        statuses = []
        def handler(*_):
            if (pid := os.fork()) == 0:
                os._exit(0 if fp.status()["collectors"].get("python") == "ok" else 1)
            statuses.append(os.waitpid(pid, 0)[1])
        signal.signal(signal.SIGUSR1, handler)
        core.call_on_main_thread(lambda: os.kill(os.getpid(), signal.SIGUSR1))
        tell(*wait_for(lambda: statuses))
    """
    assert run(lab, body) == "0\n"
