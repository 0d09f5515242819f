"""For the programs that these tests run. It imports nothing that has a fork hook of its own."""

import _thread
import os
import sys
import time

import forksafe_prof
from forksafe_prof._base.settings import Settings
from forksafe_prof._worker.collectors.samples import Samples
from forksafe_prof._worker.fork.hooks import protocol
from forksafe_prof._worker.worker import Worker

CONFIG, SAMPLER = "fsprof-config", "fsprof-sampler"
# A method that each runtime thread calls whenever it is due, with the guard held.
CALLBACKS = {CONFIG: (Worker, "_work"), SAMPLER: (Samples, "_random_below")}

_allocate_lock, _sleep = _thread.allocate_lock, time.sleep  # before gevent replaces them


def thread_name(task="/proc/thread-self"):
    try:
        with open(f"{task}/comm", "rb", buffering=0) as file:
            return file.read().decode().strip()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def on_runtime_thread():
    return thread_name() in CALLBACKS


def thread_count():
    """As the kernel counts them, and so as Python's fork warning does."""
    with open("/proc/self/stat", "rb", buffering=0) as file:
        return int(file.read().rpartition(b")")[2].split()[17])


def runtime_threads():
    names = [thread_name(f"/proc/self/task/{task}") for task in os.listdir("/proc/self/task")]
    return sorted(name for name in names if name in CALLBACKS)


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


def precede(owner, name, action):
    """Calls `action()` ahead of every call of a method."""
    original = getattr(owner, name)

    def preceded(*args, **kwargs):
        action()
        return original(*args, **kwargs)

    setattr(owner, name, preceded)


def fork_is_waiting():
    """True while some fork has claimed the guard, and so waits for its readers."""
    return bool(protocol.guard._writers)


def await_callbacks(thread, count=1):
    """Returns once that runtime thread has finished `count` more callbacks."""
    owner, name = CALLBACKS[thread]
    original, begun = getattr(owner, name), []
    precede(owner, name, lambda: thread_name() == thread and begun.append(1))
    while len(begun) <= count:
        _sleep(0.002)
    setattr(owner, name, original)


class Latch:
    """Opens once, between OS threads."""

    def __init__(self):
        self._lock = _allocate_lock()
        self._lock.acquire()

    def open(self):
        self._lock.release()

    def wait(self):
        with self._lock:
            pass


class Trap:
    """Holds a runtime thread of this process inside its next callback, until `release`."""

    def __init__(self, thread, then=bool):
        self._thread, self._then, self._pid = thread, then, os.getpid()
        self._caught, self._released = Latch(), Latch()
        self.wait, self.release = self._caught.wait, self._released.open
        precede(*CALLBACKS[thread], self._hold)

    def _hold(self):
        if self._pid == os.getpid() and thread_name() == self._thread:
            self._pid = None
            self._caught.open()
            self._released.wait()
            self._then()
