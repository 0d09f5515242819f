"""A storm's parent process. It meets the harness through marker files, so that children inherit nothing."""

import gc
import importlib
import json
import os
import sys
import time
import warnings
from collections.abc import Callable

import forksafe_prof
from forksafe_prof._worker.fork.hooks import protocol
from stress import libc
from stress.job import child, ledger
from stress.job.plan import Plan

# Past its count, a storm goes on until the harness has made enough captures, but not without end.
_MOST_EXTRA_CHILDREN = 10_000


def _load(name: str) -> Callable[[Plan], None]:
    """Only what this storm needs: every import makes each fork slower, and some bring fork hooks."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"stress.job.{module}"), function)


def _rest(announce: str, until: str, has_daemon: bool) -> None:
    """Holds still while the harness counts descriptors, threads and memory."""
    # A thread that never comes out of a stall is a hang.
    while protocol.threads.stuck_keys() or (has_daemon and not forksafe_prof.status()["connected"]):
        time.sleep(0.005)
    gc.collect()
    ledger.write(("objects", sys.getallocatedblocks()))
    ledger.announce(announce)
    _await(until)


def _await(marker: str) -> None:
    while not ledger.has(marker):
        time.sleep(0.005)


def _count_overrun_warnings() -> None:
    """A fork that gives up on a starved thread gets Python's warning by design. Any other is a fault.

    Later forks do not wait for a thread that is still in that callback, so they belong to the same overrun.
    """
    show, explained, last_stuck = warnings.showwarning, {}, {}

    def count_or_show(message: Warning | str, *details: object) -> None:
        nonlocal last_stuck
        problems = forksafe_prof.status()["problems"]
        overruns = sum(problem["count"] for problem in problems if problem["name"] == "fork-overrun")
        if "multi-threaded" in str(message) and overruns > explained.get(os.getpid(), 0):
            explained[os.getpid()] = overruns
            stuck = protocol.threads._stuck_at.copy()  # each thread's callback number, or 0 if it is in none
            if not (stuck and stuck == last_stuck and all(stuck.values())):
                ledger.write(("done", "overruns"))
            last_stuck = stuck
        else:
            show(message, *details)

    warnings.showwarning = count_or_show


def main(
    seed: str, ways: dict[str, int], count: int, single_threaded: bool, has_daemon: bool, plant: str | None
) -> None:
    child.restore_stderr()
    libc.adopt_orphans()
    warnings.filterwarnings("always" if single_threaded else "ignore", ".*multi-threaded")
    _count_overrun_warnings()
    plan, spans = Plan(seed), ledger.Numbered("parent")
    rounds = [_load(name) for name in ways]
    planted = _load(f"planted.{plant}") if plant else None
    for start in rounds * 2:  # imports, helper processes and caches are not leaks
        start(plan)
    _rest("warm", "go", has_daemon)
    if planted:
        _await("plant")
        planted(plan)
        rounds[0](plan)  # however small the storm, something is forked after the fault
    ledger.announce("planted")
    weighted = [start for start, weight in zip(rounds, ways.values(), strict=True) for _ in range(weight)]
    while plan.count < count or (plan.count < count + _MOST_EXTRA_CHILDREN and not ledger.has("enough")):
        plan.random.choice(weighted)(plan)
        spans.write(1)
    ledger.announce("done")
    _await("captured")
    _rest("resting", "leave", has_daemon)


if __name__ == "__main__":
    try:
        main(**json.loads(sys.argv[1]))
    except child.Returned:
        pass
