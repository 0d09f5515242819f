"""The training loop's own trace() blocks, each at the harness's request."""

import json
import threading
import time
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


def _for_a_time(path: str, shapes: bool, seconds: float) -> None:
    with _traced(path, shapes):
        time.sleep(seconds)


class OwnTraces:
    def __init__(self) -> None:
        self._block: Iterator[None] = iter(())

    def tick(self) -> None:
        """Call it once a step."""
        if ledger.has("request"):
            request = Path(ledger.path("request"))
            orders = json.loads(request.read_text())
            request.unlink()
            if "steps" in orders:
                self._block = _around_steps(**orders)
            else:
                threading.Thread(target=_for_a_time, kwargs=orders).start()
        next(self._block, None)
