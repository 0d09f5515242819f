"""For the programs that these tests run. It imports nothing that has a fork hook of its own."""

import os
import sys

from traps import (  # noqa: F401 - the programs use them from here
    CONFIG,
    MONITOR,
    SAMPLER,
    THREADS,
    Latch,
    Trap,
    await_callbacks,
    block_until,
    in_work,
    precede,
    rounds,
    starts,
    thread_name,
)

import forksafe_prof
from forksafe_prof._base.settings import Settings
from forksafe_prof._native import core
from forksafe_prof._worker.fork.hooks import protocol


def on_runtime_thread():
    return thread_name() in THREADS


def thread_count():
    """As the kernel counts them, and so as Python's fork warning does."""
    with open("/proc/self/stat", "rb", buffering=0) as file:
        return int(file.read().rpartition(b")")[2].split()[17])


def runtime_threads():
    names = [thread_name(f"/proc/self/task/{task}") for task in os.listdir("/proc/self/task")]
    return sorted(name for name in names if name in THREADS)


def descriptors():
    """What each open descriptor names."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        try:
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
        except FileNotFoundError:
            pass  # the listing's own
    return found


def sockets():
    return {fd: target for fd, target in descriptors().items() if target.startswith("socket:")}


def connected():
    return forksafe_prof.status()["connected"]


def problems():
    return {problem["name"]: problem["count"] for problem in forksafe_prof.status()["problems"]}


def enter(state):
    """Makes this process `armed` or `recording` for the rest of its life."""
    forksafe_prof.start()
    if state == "recording":
        forksafe_prof.trace("unused.json", rate=1000).__enter__()
    assert forksafe_prof.status()["state"] == state


def be_patient():
    """Gives forks a long deadline from now on, in a program that began with the shipped one."""
    Settings.fork_deadline_ns = protocol.deadline_ns = 60 * 10**9


def mark(name):
    with forksafe_prof.span(name):
        pass


def finish_child(function, *args):
    """Runs the rest of a child's life."""
    try:
        function(*args)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def fork(function=bool, *args):
    return os.fork() or finish_child(function, *args)


def reap(pid, expected=0):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code == expected, f"child {pid} ended with {code}"
    return pid


def fork_is_waiting():
    """True while some fork has claimed the guard, and so waits for its readers."""
    return bool(protocol.guard._writers)


def in_our_work():
    """Whether the caller was called from our work, on the main thread or the config thread."""
    return core.work_thread_key() == core.thread_key()


def queue_work():
    """Calls to make with no bytecode in between. They keep the GIL, and leave a pending call queued."""
    return _ask_for_work(_with_gil("trap_await_round", THREADS.index(MONITOR) + 1))


def summon_config_thread():
    """The same, for a thread beside a blocked main one. They leave the config thread asking for the GIL."""
    kind = THREADS.index(CONFIG) + 1
    return [_with_gil("trap_note_thread", kind), *_ask_for_work(_with_gil("trap_await_thread", kind))]


def _with_gil(function, argument):
    from ctypes import PyDLL
    from functools import partial

    return partial(getattr(PyDLL(None), function), argument)


def _ask_for_work(wait):
    from functools import partial

    # The last is not for order: it is longer than the GIL's switch interval.
    return [partial(core.call_work_by, 0), wait, _with_gil("usleep", 10_000)]


def on_another_thread(function):
    """This thread is blocked meanwhile."""
    from operator import call
    from threading import Lock, Thread

    def run():
        blocked.acquire()
        try:
            function()
        finally:
            done.release()

    blocked, done, thread = Lock(), Lock(), Thread(target=run)
    blocked.acquire(), done.acquire()
    thread.start()
    list(
        map(call, [blocked.release, done.acquire])
    )  # with no bytecode in between, it keeps the GIL until it blocks
    thread.join()
