"""Each function prepares a workload, and returns one burst of it."""

import contextlib
import json
from collections.abc import Callable

Burst = Callable[[], object]
CALLS = 10_000
SPANS = 1000


def empty_calls() -> Burst:
    def leaf() -> None:
        pass

    def burst() -> None:
        for _ in range(CALLS // 4):
            leaf()
            leaf()
            leaf()
            leaf()

    return burst


def cpu_bound(numbers: int = 6000) -> Burst:
    """Loops, small calls, allocation and some C."""

    def is_prime(number: int) -> bool:
        divisor = 2
        while divisor * divisor <= number and number % divisor:
            divisor += 1
        return divisor * divisor > number

    def burst() -> None:
        rows = [{"number": number, "name": str(number)} for number in range(numbers) if is_prime(number)]
        json.loads(json.dumps(sorted(rows, key=lambda row: row["name"])))

    return burst


def training() -> Burst:
    """A step of a small transformer on the CPU, fed by a DataLoader."""
    import torch

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(500, 64), torch.nn.TransformerEncoder(layer, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(list(torch.randint(500, (8000, 16))), batch_size=8)
    batches = iter(loader)

    def burst() -> None:
        optimizer.zero_grad()
        model(next(batches)).square().mean().backward()
        optimizer.step()

    return burst


def blocks(manager: Callable[[str], contextlib.AbstractContextManager[object]]) -> Burst:
    def burst() -> None:
        for _ in range(SPANS):
            with manager("x"):
                pass

    return burst
