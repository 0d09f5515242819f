"""Like `jobs`, for the checks that need PyTorch with CUDA."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

import forksafe_prof as fp
from stress.gpu import cost_jobs
from stress.gpu.jobs import REPLAYS

_ACTIVITIES = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
_trace = partial(fp.trace, gpu=True)


def identify() -> object:
    if not torch.cuda.is_available():
        return {"lacks": f"torch {torch.__version__} cannot use CUDA here"}
    return {"torch": torch.__version__}


def _add(tensor: torch.Tensor, count: int) -> None:
    """One kernel each."""
    for _ in range(count):
        tensor.add_(1)
    torch.cuda.synchronize()


def _warm_tensor() -> torch.Tensor:
    tensor = torch.zeros(1024, device="cuda")
    _add(tensor, 1)
    return tensor


@contextlib.contextmanager
def _theirs(name: str) -> Iterator[None]:
    with profile(activities=_ACTIVITIES) as profiler:
        yield
    profiler.export_chrome_trace(name)


def sharing() -> None:
    """Each profiler runs before the other, after it and inside it."""
    fp.start()
    tensor = _warm_tensor()
    with _trace("ours-first.json", ops=True), fp.span("work"):
        _add(tensor, 11)
    with _theirs("theirs-after.json"):
        _add(tensor, 12)
    with _trace("ours-after.json", ops=True), fp.span("work"):
        _add(tensor, 13)
    with _trace("ours-outside.json"):
        with fp.span("work"):
            _add(tensor, 14)
        with _theirs("theirs-inside.json"):
            _add(tensor, 15)
    with _theirs("theirs-outside.json"), _trace("ours-inside.json"):
        _add(tensor, 16)


def backward() -> None:
    """It runs on autograd's thread."""
    tensor = _warm_tensor().requires_grad_()
    with _trace("t.json", ops=True):
        for _ in range(20):
            tensor.sigmoid().sum().backward()
        torch.cuda.synchronize()


def _make_graph(tensor: torch.Tensor, nodes: int, pause_s: float = 0) -> torch.cuda.CUDAGraph:
    made = torch.cuda.CUDAGraph()
    with torch.cuda.graph(made):
        for _ in range(nodes):
            tensor.add_(1)
        time.sleep(pause_s)
    return made


def _replay(made: torch.cuda.CUDAGraph, count: int) -> None:
    for _ in range(count):
        made.replay()
    torch.cuda.synchronize()


def graph() -> None:
    tensor = _warm_tensor()
    with _trace("first.json"):
        made = _make_graph(tensor, 4, pause_s=0.25)
        _replay(made, REPLAYS)
    with _trace("second.json"):
        _replay(made, REPLAYS)


def _workloads() -> cost_jobs.Workloads:
    """Of the smallest operator, which is the worst case."""
    tensor = _warm_tensor()
    made = _make_graph(tensor, cost_jobs.NODES)
    return {
        "operator": lambda: _add(tensor, cost_jobs.KERNELS),
        "graph replay": lambda: _replay(made, cost_jobs.REPLAYS),
    }


def cost(turns: str) -> object:
    """Both profilers record the GPU alone."""
    return cost_jobs.measure(_workloads, int(turns), partial(profile, activities=[ProfilerActivity.CUDA]))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
