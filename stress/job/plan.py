"""Draws the seeded orders for children, and checks how each one ended."""

import os
import random
import time

from stress.job import child, ledger
from stress.job.child import ChildOrder

# Ends that finalize the interpreter cost several times as much as the others.
_WEIGHTS = {
    "return": 1,
    "sys.exit": 1,
    "exception": 1,
    "os._exit": 40,
    "SIGKILL": 20,
    "segfault": 10,
    "exec": 8,
    "daemon": 2,
}


class Plan:
    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self.count = 0
        self._unused_ends: dict[str, list[str]] = {}

    def order(self, way: str, end: str = "") -> ChildOrder:
        """Call it before the child's process starts: the time noted here is a bound on its birth."""
        self.count += 1
        order = ChildOrder(str(self.count), end or self._next_end(way), self.random.getrandbits(30))
        ledger.write(("child", order.key, way, order.end, time.monotonic_ns()))
        return order

    def _next_end(self, way: str) -> str:
        """Each way is first paired with every end once, so that even a short run has all the pairs."""
        unused = self._unused_ends.setdefault(way, self.random.sample(list(_WEIGHTS), len(_WEIGHTS)))
        return unused.pop() if unused else self.random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))[0]


def settle(order: ChildOrder, status: int, expected: int | None = None) -> None:
    """Notes a child's exit status. If it left a daemon, which the caller has adopted, waits for that too."""
    expected = child.EXIT_STATUS[order.end] if expected is None else expected
    ledger.write(("status", order.key, expected, status))
    if order.end == "daemon" and status == expected:
        link = ledger.path(f"daemon-{order.key}")
        ledger.write(("status", order.key, child.DAEMON_STATUS, child.reap(int(os.readlink(link)))))
        os.unlink(link)
