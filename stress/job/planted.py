"""Faults made on purpose, to show that the checks can fail."""

import os
import signal
import threading
import time

from forksafe_prof import instant, span
from stress.job import child, ledger, traps
from stress.job.plan import Plan, settle

_kept: list[object] = []


def hang(plan: Plan) -> None:
    child.reap(child.fork() or time.sleep(3600))


def crash(plan: Plan) -> None:
    order = plan.order("os.fork", "os._exit")
    settle(order, child.reap(child.fork() or os.kill(os.getpid(), signal.SIGKILL)))


def _in_child(plan: Plan, repeats: int) -> None:
    """Commits one span to the ledger, and gives it to the profiler `repeats` times."""
    order = plan.order("os.fork", "os._exit")
    if pid := child.fork():
        return settle(order, child.reap(pid))
    began_ns = time.monotonic_ns()
    for _ in range(repeats):
        with span("numbered", key=order.key, n=0):
            pass
    ledger.write(ledger.Numbered(order.key).record(0, began_ns, time.monotonic_ns()))
    return os._exit(child.EXIT_STATUS[order.end])


def lost(plan: Plan) -> None:
    _in_child(plan, 0)


def duplicated(plan: Plan) -> None:
    _in_child(plan, 2)


def phantom(plan: Plan) -> None:
    began_ns = time.monotonic_ns()
    pid = child.fork()
    if not pid:
        instant("now it is a worker")
        os._exit(0)
    child.reap(pid)
    ledger.write(("foreign", pid, began_ns, time.monotonic_ns()))


def descriptor(plan: Plan) -> None:
    os.open(os.devnull, os.O_RDONLY)


def thread(plan: Plan) -> None:
    """From Python 3.12 on, this also earns every later fork a warning."""
    threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()


def file(plan: Plan) -> None:
    os.makedirs(f"{os.environ['FSPROF_DIR']}/spools/planted", exist_ok=True)


def memory(plan: Plan) -> None:
    _kept.extend(str(n) * 20 for n in range(50_000))


def process(plan: Plan) -> None:
    if not child.fork():
        os.execlp("sleep", "sleep", "3600")  # unarmed, or the daemon would gain a descriptor too


def stderr(plan: Plan) -> None:
    os.write(2, b"planted\n")


def _stall() -> None:
    trap = traps.Trap(traps.CONFIG)
    trap.wait()
    for _ in range(10):
        child.reap(child.fork() or os._exit(0))
    trap.release()


def stalls(plan: Plan) -> None:
    _stall()
    _stall()
