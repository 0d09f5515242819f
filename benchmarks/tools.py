"""Each profiler as a block that records. What it takes to start and to save is outside the timing."""

import contextlib
import cProfile
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import forksafe_prof
from benchmarks.commands import BARE, PY_SPY

Tool = Callable[[str], contextlib.AbstractContextManager[object]]  # given a folder to write in


@contextlib.contextmanager
def armed(folder: str) -> Iterator[None]:
    forksafe_prof.start()
    while not forksafe_prof.status()["connected"]:
        time.sleep(0.002)
    yield
    forksafe_prof.stop()


@contextlib.contextmanager
def flight(folder: str) -> Iterator[None]:
    os.environ["FSPROF_FLIGHT"] = "30s"
    with armed(folder):
        if not forksafe_prof.status()["flight"]:
            sys.exit("the flight recorder did not start")
        yield
    del os.environ["FSPROF_FLIGHT"]


@contextlib.contextmanager
def recording(folder: str, **options: object) -> Iterator[None]:
    with forksafe_prof.trace(f"{folder}/trace.pftrace", **options) as tracing:
        yield
    (process,) = (one for one in tracing.processes if one["os_pid"] == os.getpid())
    if process["dropped"] or process["reason"]:
        sys.exit(f"the trace is not whole: {process}")


@contextlib.contextmanager
def viztracer(folder: str) -> Iterator[None]:
    from viztracer import VizTracer

    tracer = VizTracer(verbose=0)
    tracer.start()
    yield
    tracer.stop()
    tracer.clear()


@contextlib.contextmanager
def py_spy(folder: str) -> Iterator[None]:
    command = [str(PY_SPY), "record", "--pid", str(os.getpid()), "--format", "raw", "-o", f"{folder}/spy"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as spy:
        assert spy.stdout
        if b"Sampling" not in spy.stdout.readline():
            sys.exit("py-spy could not attach; it may need root")
        yield
        spy.send_signal(signal.SIGINT)
        spy.stdout.read()


def torch_profiler(folder: str, **options: bool) -> contextlib.AbstractContextManager[object]:
    import torch

    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options)


TOOLS: dict[str, Tool] = {
    BARE: contextlib.nullcontext,
    "nothing (the noise)": contextlib.nullcontext,
    "fsprof, armed": armed,
    "fsprof, flight recorder": flight,
    "fsprof, default capture": recording,
    "fsprof --ops": partial(recording, ops=True),
    "fsprof --python calls": partial(recording, python="calls"),
    "fsprof, every call": partial(recording, python="calls", min_call=0),
    "py-spy": py_spy,
    "viztracer": viztracer,
    "cProfile": lambda folder: cProfile.Profile(),
    "torch.profiler": torch_profiler,
    "torch.profiler, stacks": partial(torch_profiler, with_stack=True),
}


def is_installed(name: str) -> bool:
    if name == "py-spy":
        return bool(PY_SPY)
    needs = "torch" if "torch" in name or "--ops" in name else name if name == "viztracer" else "os"
    return bool(find_spec(needs))
