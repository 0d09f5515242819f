"""Ways to start a child through multiprocessing. Each function is one round."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

from stress.job import child, ledger
from stress.job.child import ChildOrder
from stress.job.plan import Plan, settle

_FORK = multiprocessing.get_context("fork")
multiprocessing.set_forkserver_preload([__name__])


def _count_fork() -> None:
    ledger.write(("fork",))


def _process(plan: Plan, method: str, way: str) -> None:
    order = plan.order(way)
    process = multiprocessing.get_context(method).Process(target=child.live, args=(order,))
    process.start()
    if method != "spawn":
        _count_fork()
    process.join()
    settle(order, process.exitcode)
    process.close()


def forked_process(plan: Plan) -> None:
    _process(plan, "fork", "Process")


def forkserver(plan: Plan) -> None:
    _process(plan, "forkserver", "forkserver")


def spawn(plan: Plan) -> None:
    _process(plan, "spawn", "spawn")


def pool(plan: Plan) -> None:
    """A worker for each task, forked by the pool's own thread."""
    orders = [plan.order("Pool", "return") for _ in range(8)]
    with _FORK.Pool(2, _count_fork, maxtasksperchild=1) as workers:
        workers.map(child.live, orders, chunksize=1)
        workers.close()
        workers.join()


def executor(plan: Plan) -> None:
    orders = [plan.order("ProcessPoolExecutor", "return") for _ in range(3)]
    with ProcessPoolExecutor(3, _FORK, _count_fork) as workers:
        list(workers.map(child.live, orders))


def _work_until_terminated(order: ChildOrder, started: int) -> None:
    spans = ledger.Numbered(order.key)
    _still_open = spans.leave_open()
    os.write(started, b".")
    for _ in range(200):  # bounded, or a worker that outlived terminate() would look like progress
        spans.write(2)
        time.sleep(2e-4)
    time.sleep(3600)


def terminated_pool(plan: Plan) -> None:
    orders = [plan.order("Pool", "Pool.terminate") for _ in range(2)]
    reader, writer = os.pipe()
    with _FORK.Pool(len(orders), _count_fork) as workers:
        results = [workers.apply_async(_work_until_terminated, (order, writer)) for order in orders]
        for _ in results:
            os.read(reader, 1)
        workers.terminate()
        workers.join()
    os.close(reader)
    os.close(writer)
