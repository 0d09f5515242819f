"""What a compile worker is given to do. A real build would take seconds, and show nothing more."""

import functools
import os
import time
from pathlib import Path

import torch

from stress.job import ledger

_FORK_NS = 200_000_000  # from the call to the birth, which includes the wait for runtime threads


def _born_after_ns() -> int:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    now_ns = time.monotonic_ns()
    age_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return now_ns - age_ns


@functools.cache
def _spans() -> ledger.Numbered:
    """Only workers call this, so none inherits another's."""
    born_ns = _born_after_ns()
    key = f"{os.getpid()}-{born_ns}"
    ledger.write(("child", key, "SubprocPool", "by-the-pool", born_ns - _FORK_NS))
    return ledger.Numbered(key)


def run(length_s: float) -> None:
    spans = _spans()
    n, numbered = spans.take()
    began_ns = time.monotonic_ns()
    with numbered:
        torch.ones(8).sum()
        time.sleep(length_s)
    ledger.write(spans.record(n, began_ns, time.monotonic_ns()))
