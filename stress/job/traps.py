"""Holds the profiler's threads, or waits for their progress, in the process that imports it.

The monitor and the sampler run no Python, so for them the process must have preload.c in LD_PRELOAD.
The tests' programs use this too. It imports nothing that has a fork hook of its own, as ctypes does.
"""

import _ctypes
import _thread
import os
import time

from forksafe_prof._native import core
from forksafe_prof._worker.worker import Worker

THREADS = MONITOR, SAMPLER, CONFIG = "fsprof-monitor", "fsprof-sampler", "fsprof-config"

# Before gevent replaces them.
_allocate_lock, _start_thread, _sleep = _thread.allocate_lock, _thread.start_new_thread, time.sleep
_program = _ctypes.dlopen(None)


def _call(function, thread):
    return _ctypes.call_function(_ctypes.dlsym(_program, f"trap_{function}"), (THREADS.index(thread) + 1,))


def starts(thread):
    """How many threads of that name there have been, in this process and before its fork."""
    return _call("starts", thread)


def rounds(thread):
    """It rises at each tick of the monitor, or each look of the sampler."""
    return _call("rounds", thread)


def thread_name(task="/proc/thread-self"):
    try:
        with open(f"{task}/comm", "rb", buffering=0) as file:
            return file.read().decode().strip()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def precede(owner, name, action):
    """Calls `action()` ahead of every call of a method."""
    original = getattr(owner, name)

    def preceded(*args, **kwargs):
        action()
        return original(*args, **kwargs)

    setattr(owner, name, preceded)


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


def _run_until(condition, asks_for_work=False):
    """It uses some CPU time, since our threads leave an idle process alone."""
    while not condition():
        if asks_for_work:
            core.call_work_by(0)
        sum(range(20_000))
        _sleep(0.001)


def block_until(condition):
    """Has work fall due while this thread is blocked and another runs, so that the config thread does it."""
    done, ids = Latch(), []

    def run():
        ids.append(_thread.get_native_id())
        _run_until(condition, asks_for_work=True)
        done.open()

    _start_thread(run, ())
    done.wait()
    while os.path.exists(f"/proc/self/task/{ids[0]}"):  # or Python's fork warning would count it
        _sleep(0.001)


def in_work(action, thread=None):
    """Has the main thread, or CONFIG, call `action()` once inside our work. Call it on the main thread."""
    left, results, original = [action], [], Worker.work

    def call_once():
        if left and (thread_name() == CONFIG if thread else core.is_main_thread()):
            result = None
            try:
                result = left.pop()()
            finally:
                Worker.work = original  # first, since the caller may put the next one there at once
                results.append(result)

    precede(Worker, "work", call_once)
    if thread:
        block_until(lambda: results)
    else:
        _run_until(lambda: results, asks_for_work=True)
    return results[0]


def await_callbacks(thread, count=1):
    """Returns once that thread has finished `count` more rounds of its work."""
    if thread == CONFIG:
        for _ in range(count + 1):
            in_work(bool, CONFIG)
    else:
        enough = rounds(thread) + (count + 1) * (2 if thread == SAMPLER else 1)  # a look may count twice
        _run_until(lambda: rounds(thread) >= enough)


class Trap:
    """Holds a thread of this process in its next round of work, until `release`.

    The monitor is held with its lock. The config thread is held with the worker's lock and the fork guard,
    and calls `then` before it goes on. Only `wait` makes sure that there is a config thread.
    """

    def __init__(self, thread, then=bool):
        self._thread, self._then, self._pid = thread, then, os.getpid()
        self._is_caught, self._released = False, Latch()
        if thread == MONITOR:  # work that it has asked for would wait for its lock, so that is put off
            work = Worker.work
            Worker.work = lambda worker: 0 if _call("is_set", MONITOR) else work(worker)
        if thread == CONFIG:
            precede(Worker, "work", self._hold)
        else:
            _call("set", thread)

    def _hold(self):
        if self._pid == os.getpid() and not self._is_caught and thread_name() == CONFIG:
            self._is_caught = True
            self._released.wait()
            self._then()

    def wait(self):
        if self._thread == CONFIG:
            block_until(lambda: self._is_caught)
        else:
            _run_until(lambda: _call("has_caught", self._thread))

    def release(self):
        if self._thread == CONFIG:
            self._released.open()
        else:
            _call("release", self._thread)
