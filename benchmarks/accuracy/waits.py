"""Programs that work, and wait in a known way: python -m benchmarks.accuracy.waits NAME SECONDS

A planted wait lasts for its time by the wall clock, less the thread's CPU time and its time in the queue for
a core, which the kernel counts. Whatever is neither running nor planted is a wait for a core.
"""

import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from benchmarks.accuracy import stopwatch
from benchmarks.accuracy.programs import spin
from benchmarks.accuracy.stopwatch import Work

_FORK = multiprocessing.get_context("fork")


def _delay() -> None:
    time.sleep(random.uniform(0.01, 0.03))


def _forever(*steps: Work) -> None:
    while True:
        for step in steps:
            step()


def _in_thread(*steps: Work) -> None:
    threading.Thread(target=_forever, args=steps, daemon=True).start()


def _in_process(*steps: Work) -> None:
    _FORK.Process(target=_forever, args=steps, daemon=True).start()


def _exchange(ask: Work, await_answer: Work) -> None:
    ask()
    await_answer()


# Each of these prepares a wait, and returns the call that waits once.


def _core() -> Work:
    """Only this thread is pinned, with its rival, so a sampler keeps any free core."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    _in_process(partial(spin, 100_000))
    return partial(spin, 100_000)


def _gil() -> Work:
    _in_thread(partial(spin, 100_000))
    return partial(spin, 500_000)


def _lock(make: Callable[[], threading.Lock], start_peer: Callable[..., None]) -> Work:
    asked, answered = make(), make()
    asked.acquire()
    answered.acquire()
    start_peer(asked.acquire, _delay, answered.release)
    return partial(_exchange, asked.release, answered.acquire)


def _pipe() -> Work:
    (questions, ask), (answers, answer) = os.pipe(), os.pipe()
    _in_process(partial(os.read, questions, 1), _delay, partial(os.write, answer, b"!"))
    return partial(_exchange, partial(os.write, ask, b"?"), partial(os.read, answers, 1))


def _polled_pipe() -> Work:
    """As multiprocessing's Queue.get waits when it has a timeout."""
    (questions, ask), (answers, answer) = _FORK.Pipe(duplex=False), _FORK.Pipe(duplex=False)
    _in_process(questions.recv, _delay, partial(answer.send, None))
    return partial(_exchange, partial(ask.send, None), lambda: answers.poll(10) and answers.recv())


def _socket() -> Work:
    ours, theirs = socket.socketpair()
    _in_process(partial(theirs.recv, 1), _delay, partial(theirs.send, b"!"))
    return partial(_exchange, partial(ours.send, b"?"), partial(ours.recv, 1))


def _disk() -> Work:
    descriptor, path = tempfile.mkstemp(dir="/var/tmp")  # /tmp is often in memory
    os.unlink(path)
    block = os.urandom(1 << 16)

    def write_through() -> None:
        for _ in range(50):
            os.pwrite(descriptor, block, 0)
            os.fsync(descriptor)

    return write_through


def _child() -> Work:
    return lambda: os.waitpid(os.posix_spawnp("sleep", ["sleep", "0.03"], os.environ), 0)


# By name: the state, and how it is prepared.
PLANTS: dict[str, tuple[str, Callable[[], Work]]] = {
    "core": ("core", _core),
    "gil": ("gil", _gil),
    "thread-lock": ("lock", partial(_lock, threading.Lock, _in_thread)),
    "process-lock": ("lock", partial(_lock, _FORK.Lock, _in_process)),
    "pipe": ("pipe", _pipe),
    "polled-pipe": ("pipe", _polled_pipe),
    "socket": ("socket", _socket),
    "disk": ("disk", _disk),
    "child": ("child", _child),
    "sleep": ("sleep", lambda: _delay),
}
# "in-turn" has one thread go straight from each kind of wait to the next.
PROGRAMS = {name: [name] for name in PLANTS} | {
    "in-turn": ["pipe", "socket", "thread-lock", "child", "sleep"]
}


def _queued_s() -> float:
    with open("/proc/thread-self/schedstat") as file:
        return int(file.read().split()[1]) / 1e9


def _blocked_s() -> float:
    """A clock that runs only while this thread is blocked."""
    return time.perf_counter() - time.thread_time() - _queued_s()


def run(name: str, seconds: float) -> dict[str, float]:
    """The seconds in each state, and of `measured`."""
    waits = [(state, prepare()) for state, prepare in map(PLANTS.get, PROGRAMS[name])]
    times: Counter[str] = Counter()

    def work_and_wait() -> None:
        began, cpu_began = _blocked_s(), time.thread_time()
        while stopwatch.has_time():
            spin(100_000)
            for state, wait in waits:
                wait()
                ended = _blocked_s()
                times[state] += ended - began
                began = ended
        times["running"] = time.thread_time() - cpu_began

    whole = stopwatch.run(partial(stopwatch.measured, work_and_wait), seconds)
    times["core"] += sum(whole.values()) - times.total()
    return {**times, **whole}


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], float(sys.argv[2]))))
