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
from forksafe_prof._base.units import NEVER_NS
from forksafe_prof._native import core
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
    core.halt_threads(NEVER_NS)  # a thread that never comes out of a stall is a hang
    core.reopen_threads()
    core.resume_threads()
    while has_daemon and not forksafe_prof.status()["connected"]:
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

    Later forks do not wait for a thread that is still in that stall, so they belong to the same overrun.
    """
    show, halt, explained, has_waited = warnings.showwarning, core.halt_threads, {}, False

    def noting_halt(deadline_ns: int) -> bool:
        nonlocal has_waited
        is_in_time = halt(deadline_ns)
        has_waited = is_in_time or core.now_ns() >= deadline_ns
        return is_in_time

    def count_or_show(message: Warning | str, *details: object) -> None:
        problems = forksafe_prof.status()["problems"]
        overruns = sum(problem["count"] for problem in problems if problem["name"] == "fork-overrun")
        if "multi-threaded" in str(message) and overruns > explained.get(os.getpid(), 0):
            explained[os.getpid()] = overruns
            if has_waited:
                ledger.write(("done", "overruns"))
        else:
            show(message, *details)

    warnings.showwarning, core.halt_threads = count_or_show, noting_halt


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
