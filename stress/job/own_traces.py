"""The training loop's own trace() blocks, each at the harness's request."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from forksafe_prof import trace
from stress.job import ledger


@contextmanager
def _traced(path: str, shapes: bool) -> Iterator[None]:
    with trace(path, ops=True, record_shapes=shapes):
        yield
    ledger.announce(f"{Path(path).name}.done")


def _around_steps(path: str, shapes: bool, steps: int) -> Iterator[None]:
    with _traced(path, shapes):
        for _ in range(steps):
            yield


def _on_a_thread(path: str, shapes: bool, steps: int) -> Iterator[None]:
    """The block opens and closes wherever the loop happens to be, with at least `steps` steps between."""
    is_open, may_close = threading.Event(), threading.Event()

    def block() -> None:
        with _traced(path, shapes):
            is_open.set()
            may_close.wait()

    threading.Thread(target=block).start()
    while not is_open.is_set():
        yield
    yield from [None] * steps
    may_close.set()


class OwnTraces:
    def __init__(self) -> None:
        self._block: Iterator[None] = iter(())

    def tick(self) -> None:
        """Call it once a step."""
        if ledger.has("request"):
            request = Path(ledger.path("request"))
            orders = json.loads(request.read_text())
            request.unlink()
            self._block = (_on_a_thread if orders.pop("on_a_thread") else _around_steps)(**orders)
        next(self._block, None)
