"""The programs that the GPU checks trace: `python -m stress.gpu.jobs NAME [ARGUMENT]`.

Each writes its traces into the current folder, and prints what it knows as one line of JSON.
"""

import contextlib
import ctypes
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

import forksafe_prof as fp
from stress.gpu.device import CudaDevice, CudaError

CHILD_COUNTS = (1, 10, 1000, 5000)
ROUND_THREADS, ROUND_LAUNCHES = 3, 500
CLOCK_KERNEL_NS = 2_000_000


def identify() -> object:
    return CudaDevice().name()


def records() -> None:
    with fp.trace("t.json"):
        device = CudaDevice()
        device.launch(1, shape=(2, 3, 4, 32, 2, 3), shared_bytes=1024)
        device.fill_and_copy(1 << 20)
        device.synchronise()


def _launch_and_return(count: int) -> None:
    CudaDevice().launch(count, f"child{count}", 20_000)


def children(method: str) -> object:
    # As torch.cuda.device_count() leaves a parent: the driver loaded, and only NVML initialised.
    ctypes.CDLL("libcuda.so.1")
    with contextlib.suppress(OSError):
        ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2()
    context = multiprocessing.get_context(method)
    with fp.trace("t.json"):
        started = [context.Process(target=_launch_and_return, args=(count,)) for count in CHILD_COUNTS]
        for child in started:
            child.start()
        for child in started:
            child.join()
    after = context.Process(target=_launch_and_return, args=(1,))  # the capture has left the parent clean
    after.start()
    after.join()
    return [child.exitcode for child in (*started, after)]


def _task(count: int) -> None:
    CudaDevice().run(count, "task")


def pool() -> None:
    with fp.trace("t.json"), multiprocessing.get_context("fork").Pool(3) as workers:
        workers.map(_task, range(1, 41), 1)


def _in_child(work: Callable[[], int]) -> int:
    """The child leaves through exit(), so that the handlers which CUPTI left in it run."""
    if (pid := os.fork()) == 0:
        sys.exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _try_cuda() -> int:
    with fp.span("in the child"):
        try:
            CudaDevice()
        except CudaError as error:
            return error.code
    return 0


def _trace_a_try() -> int:
    with fp.trace("before.json"):
        return _try_cuda()


def poisoned() -> object:
    fp.start()
    device = CudaDevice()
    codes = [_in_child(_trace_a_try)]
    with fp.trace("during.json"):
        for _ in range(10):
            device.launch(100, "parent", 50_000)
            codes.append(_in_child(_try_cuda))
        device.synchronise()
    return codes


def clock(seconds: str) -> None:
    device = CudaDevice()
    device.run()
    with fp.trace("t.json"):
        end = time.monotonic() + float(seconds)
        while time.monotonic() < end:
            with fp.span("launch and wait"):
                device.run(duration_ns=CLOCK_KERNEL_NS)
            time.sleep(0.005)


def graphs() -> None:
    device = CudaDevice()
    earlier = device.make_graph(5, "earlier")
    device.call("cuGraphLaunch", *earlier)
    device.synchronise()
    for name in ("first.json", "second.json"):
        with fp.trace(name):
            during = device.make_graph(3, "during", pause_s=0.35)  # several flushes fall inside
            for graph in (earlier, during) * 20:
                device.call("cuGraphLaunch", *graph)
            device.synchronise()


def rounds(count: str) -> object:
    device = CudaDevice()
    device.run(name="inside")

    def work() -> None:
        device.enter_thread()
        device.run(ROUND_LAUNCHES, "inside")

    edges_s = []
    for number in range(int(count)):
        asked = time.monotonic()
        with fp.trace(f"{number}.json"):
            began = time.monotonic()
            threads = [threading.Thread(target=work) for _ in range(ROUND_THREADS)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            ended = time.monotonic()
        edges_s.append((began - asked, time.monotonic() - ended))
        device.run(10, "outside")
    return edges_s


def _work_until_killed() -> None:
    device = CudaDevice()
    device.run()
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        device.run(20, duration_ns=50_000)
    fp.instant("killed")
    os.kill(os.getpid(), signal.SIGKILL)


def killed() -> None:
    with fp.trace("t.json"):
        child = multiprocessing.get_context("fork").Process(target=_work_until_killed)
        child.start()
        child.join()


def busy() -> None:
    """Until its input ends."""
    device = CudaDevice()
    device.run()
    reader = threading.Thread(target=sys.stdin.read)
    reader.start()
    fp.start()
    print("ready", flush=True)
    while reader.is_alive():
        device.run(10, duration_ns=1_000_000)


def time_calls(work: Callable[[], object], seconds: float) -> float:
    """The median, in microseconds."""
    times_ns, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        began_ns = time.perf_counter_ns()
        work()
        times_ns.append(time.perf_counter_ns() - began_ns)
    return sorted(times_ns)[len(times_ns) // 2] / 1000


def launch_cost(seconds: str) -> object:
    device = CudaDevice()

    def measure() -> float:
        return time_calls(lambda: device.run(200, duration_ns=0), float(seconds)) / 200

    _, before = measure(), measure()
    with fp.trace("t.json", python="off"):
        during = measure()
    return {"before": before, "during": during, "after": measure()}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
