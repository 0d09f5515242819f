"""Like `jobs`, for the checks that need PyTorch with CUDA."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator

import torch
from torch.profiler import ProfilerActivity, profile

import forksafe_prof as fp
from stress.gpu.jobs import time_calls

_ACTIVITIES = [ProfilerActivity.CPU, ProfilerActivity.CUDA]


def identify() -> object:
    return torch.__version__ if torch.cuda.is_available() else None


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
    with fp.trace("ours-first.json", ops=True), fp.span("work"):
        _add(tensor, 11)
    with _theirs("theirs-after.json"):
        _add(tensor, 12)
    with fp.trace("ours-after.json", ops=True), fp.span("work"):
        _add(tensor, 13)
    with fp.trace("ours-outside.json"):
        with fp.span("work"):
            _add(tensor, 14)
        with _theirs("theirs-inside.json"):
            _add(tensor, 15)
    with _theirs("theirs-outside.json"), fp.trace("ours-inside.json"):
        _add(tensor, 16)


def graph() -> None:
    tensor, replayed = _warm_tensor(), torch.cuda.CUDAGraph()
    with fp.trace("t.json"):
        with torch.cuda.graph(replayed):
            for _ in range(4):
                tensor.add_(1)
            time.sleep(0.25)
        for _ in range(10):
            replayed.replay()
        torch.cuda.synchronize()


def cost(profiler: str, seconds: str) -> object:
    """Of the smallest operator, which is the worst case. Both record the GPU alone."""
    tensor = _warm_tensor()

    def measure() -> float:
        return time_calls(lambda: _add(tensor, 200), float(seconds)) / 200

    _, before = measure(), measure()
    with fp.trace("t.json", python="off") if profiler == "ours" else profile(activities=_ACTIVITIES[1:]):
        during = measure()
    return {"before": before, "during": during, "after": measure()}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
