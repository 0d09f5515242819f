"""Forks that skip Python's hooks, so that Python still believes in the threads that were left behind."""

import sys

import pytest

from tests.support import FREE_THREADED


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
@pytest.mark.parametrize("forker", ["the main thread", "another thread"])
def test_a_fork_from_c_while_recording_hangs_nothing_and_mixes_nothing_up(lab, library, forker):
    """CDLL gives up the GIL for the call, and PyDLL keeps it. By then the monitor is queueing a call for the
    main thread or, if that is blocked, the config thread is asking for the GIL.
    """
    out = lab.run(f"""
        import ctypes, functools, operator, os, forksafe_prof as fp, probes
        is_main = {forker!r} == "the main thread"
        # No bytecode runs between these, so a request for the GIL stays unanswered until the fork.
        ask = [functools.partial(probes.core.call_work_by, 0)] if is_main else probes.summon_config_thread()

        def child(number):
            if number % 2:
                probes.mark("child")
                probes.await_callbacks(probes.SAMPLER)
            else:
                sum(n for n in range(10_000))  # it never calls us, so we get no chance to mend anything

        def forks():
            for number in range(60):
                calls = [*ask, functools.partial(sum, range(number * 200)), ctypes.{library}(None).fork]
                with fp.span("parent"):
                    *_, pid = map(operator.call, calls)
                if not pid:
                    probes.finish_child(child, number)
                probes.reap(pid)
                if number % 2:
                    tell(pid)

        with fp.trace("t.json", rate=10_000):
            forks() if is_main else probes.on_another_thread(forks)
        tell(os.getpid())
    """)
    *children, parent = map(int, out.split())
    trace = lab.trace("t.json")
    assert [span["pid"] for span in trace.spans(name="parent")] == [parent] * 60
    assert [(span["pid"], span["tid"]) for span in trace.spans(name="child")] == [(c, c) for c in children]


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_a_child_forked_from_c_gets_through_sys_exit(lab, library):
    """Our exit handler finds the parent's threads, connection and recorder, and must leave them be."""
    lab.start_daemon()
    out = lab.run(f"""
        import ctypes, os, sys, forksafe_prof as fp, probes
        with fp.trace("t.json", rate=10_000):
            wait_for(probes.connected)
            connection = probes.sockets()
            for _ in range(5):
                if (pid := ctypes.{library}(None).fork()) == 0:
                    sys.exit(7)
                probes.reap(pid, 7)
            probes.await_callbacks(probes.MONITOR)
            assert probes.sockets() == connection
            probes.mark("afterwards")
        tell(os.getpid())
    """)
    assert [span["pid"] for span in lab.trace("t.json").spans()] == [int(out)]


@pytest.mark.parametrize("python", ["sample", "calls"])
def test_threads_that_a_fork_from_c_left_behind_are_never_looked_at(lab, python):
    """Python still lists them, but their C stacks are given to new threads, or unmapped."""
    out = lab.run(f"""
        import ctypes, os, sys, threading, forksafe_prof as fp, probes
        entered, done = threading.Semaphore(0), threading.Event()

        def left_behind():
            entered.release()
            done.wait()

        def is_asleep(thread):
            frame = sys._current_frames()[thread.ident]
            with open(f"/proc/self/task/{{thread.native_id}}/stat", "rb") as file:
                return frame.f_code.co_name == "wait" and b") S" in file.read()

        def child():
            # When a thread is joined, the C library unmaps the spare stacks beyond 40 MB.
            libc, thread = ctypes.PyDLL(None), ctypes.c_ulong()
            assert libc.pthread_create(ctypes.byref(thread), None, libc.getpid, None) == 0
            assert libc.pthread_join(thread, None) == 0
            wait_for(lambda: probes.thread_count() == 1)  # or Python's fork warning could count it
            probes.mark("child")
            if {python!r} == "sample":
                probes.await_callbacks(probes.SAMPLER)
            probes.reap(os.fork() or os._exit(0))  # the note of a fork reads every thread's frames

        # So many that a wake-up of ours shares a slot with one of them in Python's table of waiters.
        threading.stack_size(1 << 20)
        threads = [threading.Thread(target=left_behind) for _ in range(100)]
        for thread in threads:
            thread.start(), entered.acquire()
        try:
            with fp.trace("t.json", python={python!r}):
                wait_for(lambda: all(map(is_asleep, threads)))
                tell(probes.reap(ctypes.PyDLL(None).fork() or probes.finish_child(child)))
        finally:
            done.set()
    """)
    events = lab.trace("t.json").find(pid=int(out), ph="X")
    assert {event["name"] for event in events if "left_behind" in event["name"]} == set()
    assert "child" in {event["name"] for event in events}


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="Python itself needs PyOS_BeforeFork from 3.13")
def test_a_c_server_that_runs_only_the_child_hooks_has_its_workers_recorded(lab):
    """As uWSGI can: fork(), then PyOS_AfterFork_Child(), and nothing in the parent."""
    out = lab.run("""
        import ctypes, forksafe_prof as fp, probes

        def worker():
            ctypes.pythonapi.PyOS_AfterFork_Child()
            probes.await_callbacks(probes.SAMPLER)
            wait_for(lambda: probes.runtime_threads() == [probes.MONITOR, probes.SAMPLER])
            probes.mark("worker")

        with fp.trace("t.json"):
            for _ in range(3):
                tell(probes.reap(ctypes.PyDLL(None).fork() or probes.finish_child(worker)))
            probes.await_callbacks(probes.SAMPLER)
    """)
    trace, workers = lab.trace("t.json"), list(map(int, out.split()))
    assert [span["pid"] for span in trace.spans()] == workers
    assert len(trace.processes) == 4


@pytest.mark.skipif(FREE_THREADED, reason="it needs a GIL")
def test_a_child_does_not_hand_the_gil_to_a_waiter_that_was_left_behind(lab):
    """The child's config thread asks for the GIL, where without us nobody might have."""
    out = lab.run("""
        import ctypes, sys, threading, forksafe_prof as fp, probes
        libc, woken = ctypes.PyDLL(None), probes.Latch()

        def sleeps(thread):
            text = ctypes.create_string_buffer(4096)
            fd = libc.open(b"/proc/self/task/%d/status" % thread.native_id, 0)
            libc.read(fd, text, 4095), libc.close(fd)
            is_asleep = b"(sleeping)" in text.value
            return is_asleep and text.value.split(b"\\nvoluntary_ctxt_switches:")[1].split()[0]

        def child():
            sys.setswitchinterval(0.005)
            fp.start()
            probes.await_callbacks(probes.CONFIG, 20)

        fp.start(), fp.stop()  # no thread of ours is at the door, and the hooks stay
        sys.setswitchinterval(1000)  # so the waiter asks for nothing, and this thread keeps the GIL
        waiter = threading.Thread(target=woken.wait)
        waiter.start()
        wait_for(lambda: sys._current_frames()[waiter.ident].f_code.co_name == "wait")
        while not (before := sleeps(waiter)):
            pass
        woken.open()
        while sleeps(waiter) in (False, before):
            pass
        probes.reap(libc.fork() or probes.finish_child(child))
        tell("done")
    """)
    assert out == "done\n"


def test_a_child_can_collect_garbage_once_our_threads_have_reused_the_lost_stacks(lab):
    """Without a GIL, a collection follows each thread's references through its C stack."""
    out = lab.run("""
        import ctypes, gc, sys, threading, forksafe_prof as fp, probes
        done = probes.Latch()

        class LeftBehind:
            def __call__(self):  # Python keeps this method's reference on the C stack
                done.wait()

        def child():
            libc, thread = ctypes.PyDLL(None), ctypes.c_ulong()
            fp.status()
            assert libc.pthread_create(ctypes.byref(thread), None, libc.getpid, None) == 0
            assert libc.pthread_join(thread, None) == 0  # which unmaps the spare stacks beyond 40 MB
            gc.collect()

        def is_asleep(thread):
            with open(f"/proc/self/task/{thread.native_id}/stat", "rb") as file:
                return sys._current_frames()[thread.ident].f_code.co_name == "wait" and b") S" in file.read()

        fp.start()
        threading.stack_size(8 << 20)
        threads = [threading.Thread(target=LeftBehind(), daemon=True) for _ in range(10)]
        for thread in threads:
            thread.start()
        wait_for(lambda: all(map(is_asleep, threads)))
        probes.reap(ctypes.PyDLL(None).fork() or probes.finish_child(child))
        tell("done")
    """)
    assert out == "done\n"


# From 3.14, the config thread takes this lock without the GIL, to make its state.
THREAD_LIST_LIBRARY = """
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#include <internal/pycore_runtime.h>
#include <pthread.h>
static void lock(void) { /* PyMutex_Lock would let go of the GIL */
    while (!__sync_bool_compare_and_swap(&_PyRuntime.interpreters.mutex._bits, 0, _Py_LOCKED)) usleep(20);
}
static void unlock(void) { PyMutex_Unlock(&_PyRuntime.interpreters.mutex); }
void hold_across_forks(void) { pthread_atfork(lock, unlock, NULL); }
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="until 3.14 we take that lock with the GIL")
def test_a_child_does_not_wait_for_the_list_of_threads(lab):
    lab.compile_library(THREAD_LIST_LIBRARY)
    out = lab.run("""
        import ctypes, threading
        ctypes.PyDLL("./library.so").hold_across_forks()  # first, so that it locks after our handler
        import forksafe_prof.auto, probes

        def child():
            thread = threading.Thread(target=tell, args=["child"])
            thread.start(), thread.join()

        probes.reap(ctypes.PyDLL(None).fork() or probes.finish_child(child))
    """)
    assert out == "child\n"


@pytest.mark.parametrize("main_thread_is", ["in its own code", "in a call of ours"])
def test_a_child_of_another_thread_keeps_our_threads_when_it_forks_and_is_not_warned(lab, main_thread_is):
    """Python's main thread, which runs pending calls, is one that was left behind."""
    out = lab.run(
        f"""
        import ctypes, sys, threading, warnings, probes
        from forksafe_prof._native import core
        reaped = probes.Latch()
        if sys.version_info < (3, 14):  # later ones warn there without us too
            warnings.simplefilter("always", DeprecationWarning)

        def child():
            probes.mark("child")
            for _ in range(3):
                probes.reap(probes.fork())
                probes.await_callbacks(probes.SAMPLER)
            tell("child")

        def main_thread_is_asleep():
            with open("/proc/self/stat", "rb") as file:
                frame = sys._current_frames()[threading.main_thread().ident]
                return frame.f_code is reaped.wait.__code__ and b") S" in file.read()

        def fork():
            wait_for(main_thread_is_asleep)
            probes.reap(ctypes.PyDLL(None).fork() or probes.finish_child(child))
            reaped.open()

        probes.enter("recording")
        threading.Thread(target=fork).start()
        reaped.wait() if {main_thread_is!r} == "in its own code" else core.shielded(reaped.wait)()
        """,
    )
    assert out == "child\n"


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_a_child_forked_while_the_monitor_holds_its_lock_registers_and_records(lab, library):
    lab.start_daemon()
    out = lab.run(f"""
        import ctypes, forksafe_prof as fp, probes

        def child():
            probes.mark("child")
            wait_for(probes.connected)
            probes.await_callbacks(probes.SAMPLER)
            fp.stop()
            assert probes.thread_count() == 1 and probes.problems() == {{}}

        with fp.trace("t.json"):
            wait_for(probes.connected)
            trap = probes.Trap(probes.MONITOR)
            trap.wait()
            tell(probes.reap(ctypes.{library}(None).fork() or probes.finish_child(child)))
            trap.release()
    """)
    assert [span["pid"] for span in lab.trace("t.json").spans()] == [int(out)]


SLOW_UNLOCK_LIBRARY = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>
static _Atomic int is_wanted, has_begun;
void slow_down(void) { is_wanted = 1; }
void await_slowness(void) { while (!has_begun) usleep(1000); }
int UNLOCK(void *lock) {
    char name[16] = "";
    if (is_wanted) prctl(PR_GET_NAME, name);
    if (strcmp(name, "fsprof-monitor") == 0) is_wanted = 0, has_begun = 1, usleep(200000);
    return ((int (*)(void *))dlsym(RTLD_NEXT, "UNLOCK"))(lock);
}
"""


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="from 3.13 those locks make no call to be held in")
@pytest.mark.parametrize("unlock", ["sem_post", "pthread_mutex_unlock"], ids=["the queue's", "the GIL's"])
def test_a_child_does_not_inherit_a_lock_that_the_monitor_took_to_queue_a_call(lab, unlock):
    lab.compile_library(SLOW_UNLOCK_LIBRARY.replace("UNLOCK", unlock))
    lab.run(
        """
        import ctypes, functools, operator, time, forksafe_prof.auto, probes
        libc = ctypes.PyDLL(None)

        def child():
            time.sleep(0)
            probes.mark("rebuilds the child")
            probes.in_work(bool)

        calls = [libc.slow_down, functools.partial(probes.core.call_work_by, 0), libc.await_slowness]
        *_, pid = map(operator.call, [*calls, libc.fork])
        probes.reap(pid or probes.finish_child(child))
        """,
        env={"LD_PRELOAD": f"{lab.env['LD_PRELOAD']}:{lab.folder}/library.so"},
    )


@pytest.mark.parametrize(
    "then", ["probes.reap(probes.fork(probes.mark, 'grandchild'))", "sys.exit()", "call_beside_a_thread()"]
)
def test_a_child_of_a_fork_that_calls_no_handler_at_all_can_fork_and_exit(lab, then):
    """_Fork() skips pthread_atfork's handlers too. The first fork maps what the child then lacks."""
    lab.run(f"""
        import ctypes, os, sys, forksafe_prof as fp, probes
        libc = ctypes.PyDLL(None)
        fork = getattr(libc, "_Fork", libc.fork)

        def call_beside_a_thread():
            import threading
            (thread := threading.Thread(target=threading.Event().wait)).start()
            fp.status()
            os._exit(thread.ident not in sys._current_frames())

        probes.enter("recording")
        probes.reap(probes.fork())
        probes.core.halt_threads(2**62)  # or one of ours could hold a lock of libc's
        if not (pid := fork()):
            {then}
            os._exit(0)
        probes.core.reopen_threads()
        probes.reap(pid)
        assert probes.problems() == {{}}, probes.problems()
    """)
