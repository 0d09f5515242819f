"""A training loop whose numbers depend only on how many steps it has taken."""

import hashlib
import json
import random
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.profiler import record_function
from torch.utils.data import DataLoader, TensorDataset

from stress.job import child, ledger
from stress.job.own_traces import OwnTraces
from stress.job.user_profiler import Ranges, UserProfiler

_REST_S = 0.01  # in each step, which keeps the traces small and the control run short


def _batches() -> Iterator[list[torch.Tensor]]:
    """Epochs from workers that stay, and from workers that are forked anew, in turn."""
    data = TensorDataset(torch.randn(256, 32), torch.randint(10, (256,)))
    loaders = [
        DataLoader(data, batch_size=4, shuffle=True, num_workers=2, persistent_workers=stay)
        for stay in (True, False)
    ]
    while True:
        for loader in loaders:
            yield from loader


def main(seed: str, steps: int | None = None, has_profiler: bool = False, plant: str | None = None) -> None:
    """With no `steps`, it runs until the harness tells it to leave."""
    child.restore_stderr()
    warnings.filterwarnings("ignore", ".*multi-threaded")  # DataLoader's queues have threads
    warnings.filterwarnings("ignore", "This DataLoader will create")  # on one core
    rng = random.Random(seed)
    torch.manual_seed(rng.getrandbits(32))
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    ranges, traces, checksum = Ranges(rng), OwnTraces(), hashlib.sha256()
    profiler = UserProfiler(rng, ranges, finds_nothing=plant == "result")
    for step, (inputs, labels) in enumerate(_batches(), 1):
        ranges.tick()
        traces.tick()
        if has_profiler:
            profiler.tick()
        optimizer.zero_grad()
        with record_function("forward"):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        checksum.update(loss.item().hex().encode())
        if step == 1:
            if plant == "result":
                torch.rand(1)
            if steps is None:
                ledger.announce("warm")
        if steps is None:
            time.sleep(_REST_S)
        else:
            ledger.write(("done", "steps"))  # not under captures, where it would hide a hung one
        if (step >= steps if steps else ledger.has("leave")) and profiler.is_idle:
            break
    ranges.close()
    result = {"steps": step, "checksum": checksum.hexdigest()}
    result |= {"profiles": profiler.exported, "faults": profiler.faults}
    Path(ledger.path("result")).write_text(json.dumps(result))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
