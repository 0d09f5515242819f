"""A parent that forks every 5 ms, and changes function every 50 ms so that gaps in its samples show."""

import os
import time

from stress.job import child, ledger

PERIOD_NS = 5_000_000
PHASE_NS = 50_000_000


def _fork_until(end_ns: int, unreaped: list[int]) -> None:
    while (now_ns := time.monotonic_ns()) < end_ns:
        unreaped.append(child.fork() or os._exit(0))
        if len(unreaped) > 4:
            ledger.write(("status", "cadence", 0, child.reap(unreaped.pop(0))))
        due_ns = now_ns - now_ns % PERIOD_NS + PERIOD_NS
        while time.monotonic_ns() < due_ns:  # busy, so the GIL is never offered
            pass


def even_phase(end_ns: int, unreaped: list[int]) -> None:
    _fork_until(end_ns, unreaped)


def odd_phase(end_ns: int, unreaped: list[int]) -> None:
    _fork_until(end_ns, unreaped)


def main() -> None:
    child.restore_stderr()
    unreaped: list[int] = []
    os.symlink(str(os.getpid()), ledger.path("warm"))
    while not os.path.lexists(ledger.path("leave")):
        phase = time.monotonic_ns() // PHASE_NS
        (odd_phase if phase % 2 else even_phase)((phase + 1) * PHASE_NS, unreaped)
    for pid in unreaped:
        child.reap(pid)


if __name__ == "__main__":
    main()
