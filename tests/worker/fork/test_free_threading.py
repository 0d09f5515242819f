"""Faults that only a Python without the GIL has."""

import pytest

from tests.support import FREE_THREADED
from tests.worker.fork import THREADED

STRANDER = """
#include <Python.h>
#include <pthread.h>
static PyObject *target;
static void strand(void) {
    if (target) target->ob_mutex._bits = 1;
    target = NULL;
}
void install(void) { pthread_atfork(NULL, NULL, strand); }
void aim(PyObject *object) { target = object; }
"""


@pytest.mark.skipif(not FREE_THREADED, reason="only free-threaded objects have locks")
def test_a_child_does_not_hang_on_a_dict_of_ours_that_a_stopped_thread_was_handed(lab):
    """A waiter is handed the lock while the fork has it stopped. The first hook sets that state by hand."""
    output = lab.run("""
        import ctypes, os
        def strand():
            parts = (protocol, protocol.guard, lifecycle._lock)
            shared = [value for part in parts for value in vars(part).values() if isinstance(value, dict)]
            for container in (*shared, diagnostics._problems):
                ctypes.c_uint8.from_address(id(container) + 10).value = 1  # PyObject.ob_mutex
        os.register_at_fork(after_in_child=strand)
        import forksafe_prof.auto
        from forksafe_prof._base import diagnostics
        from forksafe_prof import fork_guard, status
        from forksafe_prof._worker.fork.hooks import protocol
        from forksafe_prof._worker import lifecycle
        with fork_guard():
            child = os.fork()
        os.wait() if child else tell(status()["state"])
    """)
    assert output == "armed\n"


@pytest.mark.skipif(not FREE_THREADED, reason="only free-threaded objects have locks")
@pytest.mark.parametrize("target", ["list_of(before)", "list_of(after_in_parent)"])
def test_a_child_does_not_hang_on_anything_else_that_our_hooks_make_forkers_lock(lab, target):
    """Python locks its lists of hooks to copy them. The state is set by hand inside fork()."""
    lab.compile_library(STRANDER)
    output = lab.run(
        f"""
        import ctypes, gc, os
        strander = ctypes.PyDLL("./library.so")
        strander.install()  # before our handler
        import forksafe_prof.auto, probes

        def list_of(hook):
            return next(found for found in gc.get_referrers(hook) if isinstance(found, list))

        def child():
            probes.reap(probes.fork())

        before, after_in_parent = lambda: None, lambda: None
        os.register_at_fork(before=before, after_in_parent=after_in_parent)
        strander.aim(ctypes.py_object({target}))
        probes.reap(probes.fork(child))
        tell("done")
        """
    )
    assert output == "done\n"


@pytest.mark.skipif(not FREE_THREADED, reason="only free-threaded objects have locks")
def test_children_do_not_hang_when_forkers_read_the_names_of_threads_at_once(lab):
    """They are read with no lock. The padding would make the others queue up behind one that was taken."""
    output = lab.run(
        """
        import threading, forksafe_prof.auto, probes
        threading._active.update(dict.fromkeys(map(str, range(100_000)), threading.main_thread()))
        together, reaped = threading.Barrier(4), []

        def run():
            for _ in range(5):
                together.wait()
                reaped.append(probes.reap(probes.fork()))

        forkers = [threading.Thread(target=run) for _ in range(4)]
        for action in (threading.Thread.start, threading.Thread.join):
            for forker in forkers:
                action(forker)
        tell(len(reaped))
        """,
        env=THREADED,
    )
    assert output == "20\n"


@pytest.mark.skipif(not FREE_THREADED, reason="with a GIL, only the forker runs at a fork")
def test_a_sample_does_not_wait_for_a_running_thread_that_a_fork_from_c_left_behind(lab):
    output = lab.run("""
        import ctypes, threading, probes
        has_begun, is_done = threading.Event(), False

        def spin():
            has_begun.set()
            while not is_done:
                pass

        def child():
            probes.mark("child")
            probes.await_callbacks(probes.SAMPLER)

        fork = ctypes.PyDLL(None).fork
        probes.enter("recording")
        spinner = threading.Thread(target=spin)
        spinner.start()
        has_begun.wait()
        for _ in range(5):
            probes.reap(fork() or probes.finish_child(child))
        is_done = True
        tell("done")
    """)
    assert output == "done\n"
