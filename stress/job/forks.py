"""Ways to start a child by calling fork. Each function is one round, and reaps all that it starts."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from forksafe_prof import fork_guard
from stress import libc
from stress.job import child, ledger
from stress.job.child import ChildOrder
from stress.job.plan import Plan, settle

_CHAIN_DEPTH = 10


def _become(order: ChildOrder) -> NoReturn:
    child.live(order)
    raise child.Returned


def _burst(plan: Plan, way: str, fork: Callable[[ChildOrder], int]) -> None:
    started = []
    for _ in range(plan.random.randint(1, 4)):
        order = plan.order(way)
        started.append((order, fork(order) or _become(order)))
    for order, pid in started:
        settle(order, child.reap(pid))


def plain(plan: Plan) -> None:
    _burst(plan, "os.fork", lambda order: child.fork())


def on_terminal(plan: Plan) -> None:
    order = plan.order("forkpty")
    pid, terminal = os.forkpty()
    if not pid:
        child.restore_stderr()
        _become(order)
    ledger.write(("fork",))
    settle(order, child.reap(pid))
    os.close(terminal)


def in_span(plan: Plan) -> None:
    def fork(order: ChildOrder) -> int:
        # Both processes leave this span. It must show once, as the parent's.
        spans = ledger.Numbered(f"parent-of-{order.key}")
        n, numbered = spans.take()
        began_ns = time.monotonic_ns()
        with numbered:
            pid = child.fork()
            if not pid and order.draw % 2:
                _become(order)
        if pid:
            ledger.write(spans.record(n, began_ns, time.monotonic_ns()))
        return pid

    _burst(plan, "in-span", fork)


def in_guard(plan: Plan) -> None:
    def fork(order: ChildOrder) -> int:
        with fork_guard():
            pid = child.fork()
            if not pid and order.draw % 2:
                _become(order)
        return pid

    _burst(plan, "in-fork_guard", fork)


def from_c(plan: Plan) -> None:
    def fork(order: ChildOrder) -> int:
        pid = libc.fork_with_gil() if order.draw % 2 else libc.fork_without_gil()
        if pid < 0:
            raise OSError("fork failed")
        if pid:
            ledger.write(("fork",))
        return int(pid)

    _burst(plan, "from-C", fork)


def from_signal_handler(plan: Plan) -> None:
    """The timer is aimed at another fork, so the signal often arrives inside the profiler's hooks."""
    order, other = plan.order("signal-handler"), plan.order("os.fork")
    pids: list[int] = []
    signal.signal(signal.SIGALRM, lambda *_: pids.append(child.fork() or _become(order)))
    signal.setitimer(signal.ITIMER_REAL, plan.random.uniform(1e-5, 1e-3))
    other_pid = child.fork() or _become(other)
    while not pids:
        time.sleep(1e-4)
    settle(order, child.reap(pids[0]))
    settle(other, child.reap(other_pid))


def chain(plan: Plan) -> None:
    """Each child forks the next at once, before it has recorded anything."""
    orders = [plan.order("chain") for _ in range(_CHAIN_DEPTH)]
    own = None
    for order in orders:
        if order.end == "daemon":
            libc.adopt_orphans()
        if pid := child.fork():
            settle(order, child.reap(pid))
            break
        own = order
    if own:
        _become(own)


def four_threads(plan: Plan) -> None:
    barrier = threading.Barrier(4)

    def run(orders: list[ChildOrder]) -> None:
        barrier.wait()
        for order in orders:
            pid = child.fork()
            if not pid:
                child.live(order)
                return
            # A child that unwinds only ends its one thread, and the process then exits with 0.
            settle(order, child.reap(pid), 0 if order.end in child.UNWINDING else None)

    batches = [[plan.order("four-threads") for _ in range(6)] for _ in range(4)]
    threads = [threading.Thread(target=run, args=(batch,)) for batch in batches]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
