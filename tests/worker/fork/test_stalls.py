"""A runtime thread loses its core, as it does in a container that has used up its CPU quota."""

import sys

import pytest

from tests.support import FREE_THREADED
from tests.worker.collectors.sampled import preloading
from tests.worker.fork import THREADED, THREADS


def test_a_child_forked_from_c_does_not_wait_for_a_thread_that_stalled_in_the_interpreter(lab):
    """It would for the GIL, or without one, for that thread to stop for a collection."""
    out = lab.run("""
        import ctypes, functools, gc, operator, probes
        from forksafe_prof._worker.worker import Worker
        with_gil, without_gil = ctypes.PyDLL(None), ctypes.CDLL(None)
        stalls = []

        def stall():
            if stalls:
                with_gil.usleep(stalls.pop())

        def forks():
            # The config thread is asking for the GIL, and gets it as the fork begins.
            calls = [functools.partial(stalls.append, 300_000), *probes.summon_config_thread()]
            for _ in range(3):
                *_, pid = map(operator.call, [*calls, without_gil.fork])
                probes.reap(pid or probes.finish_child(gc.collect))

        probes.enter("recording")
        probes.precede(Worker, "work", stall)
        probes.on_another_thread(forks)
        tell("done")
    """)
    assert out == "done\n"


STALL_S = 3 if FREE_THREADED else 0.6
# To /proc, a thread that spins looks like one that lacks a core. It outlasts the waits for a blocked one.
STAYS_RUNNABLE = f"""
#define _GNU_SOURCE
#include <time.h>
_Atomic int has_begun, has_ended;
void stall(void) {{
    struct timespec now, began;
    has_begun = 1;
    clock_gettime(CLOCK_MONOTONIC, &began);
    do clock_gettime(CLOCK_MONOTONIC, &now);
    while (!has_ended && now.tv_sec - began.tv_sec + (now.tv_nsec - began.tv_nsec) / 1e9 < {STALL_S});
    has_ended = 1;
}}
"""


def test_a_fork_from_c_waits_for_a_thread_that_lacks_only_a_core_to_take_the_gil(lab):
    """If it took the GIL just before the copy, the child would hang."""
    lab.compile_library(STAYS_RUNNABLE)
    lab.run("""
        import ctypes, os, probes
        from forksafe_prof._worker.worker import Worker
        library, fork = ctypes.CDLL("./library.so"), ctypes.CDLL(None).fork
        has_begun, has_ended = (ctypes.c_int.in_dll(library, name) for name in ("has_begun", "has_ended"))

        def fork_in_the_stall():
            while not has_begun.value:
                probes.core.call_work_by(0), sum(range(20_000))
            probes.reap(fork() or os._exit(not has_ended.value))

        probes.enter("armed")
        probes.precede(Worker, "work", lambda: probes.core.is_main_thread() or has_begun or library.stall())
        probes.on_another_thread(fork_in_the_stall)
    """)


@pytest.mark.parametrize("thread", THREADS)
def test_a_fork_from_c_goes_ahead_of_a_thread_that_is_stuck_without_the_gil(lab, thread):
    out = lab.run(f"""
        import ctypes, os, probes
        probes.enter("recording")
        trap = probes.Trap({thread!r})
        trap.wait()
        probes.reap(ctypes.CDLL(None).fork() or os._exit(0))
        trap.release()
        tell("done")
    """)
    assert out == "done\n"


def test_a_thread_that_was_only_slow_to_leave_is_waited_for_by_later_forks(lab):
    program = """
    import forksafe_prof.auto, probes

    def overruns_of(forks, deadline_ns):
        probes.protocol.deadline_ns = deadline_ns
        before = probes.problems().get("fork-overrun", 0)
        for _ in range(forks):
            probes.reap(probes.fork())
        return probes.problems().get("fork-overrun", 0) - before

    for _ in range(10):
        wait_for(lambda: overruns_of(1, deadline_ns=0))
        assert overruns_of(5, deadline_ns=60 * 10**9) == 0
    """
    lab.run(program, env=THREADED)


STALLS_BEFORE_A_LOCK = """
#include <dlfcn.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>
int PyGILState_Check(void);
static _Atomic int chosen;
void choose(void) { chosen = gettid(); }
static int has_gone(void) { return chosen && tgkill(getpid(), chosen, 0) != 0; }
void await_stall(void) { while (!has_begun && !has_gone()) usleep(1000); }
void end_stall(void) { for (has_ended = 1; !has_gone();) usleep(1000); }
int sem_wait(sem_t *lock) {
    if (chosen == gettid() && !PyGILState_Check()) stall();
    return ((int (*)(sem_t *))dlsym(RTLD_NEXT, "sem_wait"))(lock);
}
"""


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="from 3.12 a state is deleted with the GIL")
@pytest.mark.parametrize("leaves", ["before our exit handler", "after it"])
def test_a_thread_that_stalls_as_it_leaves_does_not_delete_a_state_that_the_exit_has_freed(lab, leaves):
    program = f"""
        import atexit, ctypes, sys, probes
        library = ctypes.CDLL("./library.so")

        class InTeardown:
            __del__ = staticmethod(library.end_stall)

        def leave():
            trap.release(), library.await_stall()

        sys.last_value = InTeardown()
        if {leaves!r} == "after it":
            atexit.register(leave)
        probes.enter("armed")
        trap = probes.Trap(probes.CONFIG, then=library.choose)
        trap.wait()
        if {leaves!r} != "after it":
            atexit.register(leave)
    """
    lab.run(program, env=preloading(lab, STAYS_RUNNABLE + STALLS_BEFORE_A_LOCK) | {"PYTHONMALLOC": "debug"})


STALLS_AS_IT_ENDS = """
#define _GNU_SOURCE
#include <pthread.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
_Atomic int ending, may_end, has_ended;
static void stall(void *unused) { for (ending = gettid(); may_end < 2;) usleep(1000); }
void stall_at_end(void) {
    pthread_key_t key;
    pthread_key_create(&key, stall);
    pthread_setspecific(key, "");
}
int open64(const char *path, int flags, int mode) {
    if (may_end == 1 && ending && strstr(path, "/stat") && !strstr(path, "/self/")) {
        for (may_end = 2; tgkill(getpid(), ending, 0) == 0;) usleep(1000);
        has_ended = 1;
    }
    return syscall(SYS_openat, -100, path, flags, mode);
}
"""


def test_a_thread_of_the_programs_is_not_taken_for_one_of_ours_that_has_just_ended(lab):
    """In a child with no main thread: 1. The monitor counts ours. 2. One ends. 3. It counts them all."""
    program = """
        import ctypes, os, threading, probes
        library = ctypes.CDLL("./library.so")

        def outlive_the_forker():
            wait_for(lambda: b") Z" in open("/proc/self/stat", "rb", buffering=0).read())
            probes.in_work(library.stall_at_end, probes.CONFIG)
            ctypes.c_int.in_dll(library, "may_end").value = 1
            wait_for(lambda: ctypes.c_int.in_dll(library, "has_ended"))
            probes.await_callbacks(probes.MONITOR)
            tell("watched")

        def fork():
            probes.reap(pid) if (pid := os.fork()) else threading.Thread(target=outlive_the_forker).start()

        probes.enter("armed")
        (thread := threading.Thread(target=fork)).start()
        thread.join()
    """
    assert lab.run(program, env=THREADED | preloading(lab, STALLS_AS_IT_ENDS)) == "watched\n"
