"""What a compile worker is given to do. A real build would take seconds, and show nothing more."""

import functools
import os
import time

import torch

from stress.job import ledger


@functools.cache
def _spans(asked_ns: int) -> ledger.Numbered:
    """Only workers call this, so none inherits another's."""
    key = f"{os.getpid()}-{asked_ns}"
    ledger.write(("child", key, "SubprocPool", "by-the-pool", asked_ns))
    return ledger.Numbered(key)


def run(length_s: float, asked_ns: int) -> None:
    """`asked_ns` is a moment before the pool was asked for this set of workers."""
    spans = _spans(asked_ns)
    n, numbered = spans.take()
    began_ns = time.monotonic_ns()
    with numbered:
        torch.ones(8).sum()
        time.sleep(length_s)
    ledger.write(spans.record(n, began_ns, time.monotonic_ns()))
