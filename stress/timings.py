"""The two timed measurements. They run alone, after the storms.

A virtual machine can lose its cores for longer than these margins, so only a full-size run is held to them.
tests/worker/fork/test_parent_threads.py checks the same promises with no clock.
"""

import json
import time

from stress.arena import Arena
from stress.audit import Ledger
from stress.job.cadence import PHASE_NS

_FORK_MARGIN_MS = 50
_LONGEST_EXIT_MS = 1000
_WINDOW_MS = 1000
_LONGEST_ANSWER_MS = 200
_LEAST_PHASES_SEEN = 0.8


def _at_most(arena: Arena, figure: str, limit: float) -> None:
    value = arena.tally.figures[figure]
    arena.tally.miss("missed_targets", f"{figure} is {value:.1f}, above {limit:g}", int(value > limit))


def wedged(arena: Arena, thread: str, holds_times: bool) -> None:
    mode = arena.tally.mode
    if mode == "armed":
        arena.start_daemon()
    arena.start_job("wedged", thread, mode=mode)
    arena.finish_job()
    figures = json.loads((arena.folder / "figures").read_text())
    arena.tally.miss("crashes", "a child of the wedged parent did not exit cleanly", figures.pop("crashes"))
    arena.tally.figures |= figures
    if holds_times:
        _at_most(arena, "first_fork_ms", figures["deadline_ms"] + _FORK_MARGIN_MS)
        _at_most(arena, "slowest_later_fork_ms", figures["deadline_ms"])  # one that paid again takes longer
        _at_most(arena, "exit_ms", _LONGEST_EXIT_MS)
    arena.check_output()
    arena.check_leftovers()


def cadence(arena: Arena, triggers: int, holds_times: bool) -> None:
    tally = arena.tally
    arena.start_daemon()
    arena.start_job("cadence", mode="armed")
    parent, began = arena.await_marker("warm"), time.monotonic()
    answers = [_trigger(arena, parent, number) for number in range(triggers)]
    arena.mark("leave")
    elapsed_ms = (time.monotonic() - began) * 1000
    arena.finish_job()
    Ledger(arena.folder / "ledger").count(tally)
    tally.figures["fork_period_ms"] = elapsed_ms / max(tally.counts["forks"], 1)
    tally.figures["slowest_answer_ms"] = max(answer_ms for answer_ms, _ in answers)
    tally.figures["least_phases_sampled"] = seen = min(share for _, share in answers)
    if holds_times:
        _at_most(arena, "slowest_answer_ms", _LONGEST_ANSWER_MS)
    is_starved = seen < _LEAST_PHASES_SEEN if holds_times else not seen
    tally.miss("missed_targets", f"only {seen:.0%} of the phases were sampled", int(is_starved))
    arena.check_output()
    arena.check_leftovers()


def _trigger(arena: Arena, parent: int, number: int) -> tuple[float, float]:
    """How long the parent took to join, and the share of its phases that samples show.

    Sampled time would prove nothing: one late sample is weighted to cover the whole gap before it.
    """
    path = arena.folder / f"trigger{number}.json"
    status = arena.finish(arena.fsprof("trace", "--pid", parent, "-d", f"{_WINDOW_MS}ms", "-o", path))
    if status:
        arena.give_up("failed_captures", f"{path.name}: the command exited {status}")
    arena.tally.counts["captures"] += 1
    trace = json.loads(path.read_bytes())
    joined = [p for p in trace["fsprof"]["processes"] if p["os_pid"] == parent and p["outcome"] == "traced"]
    if not joined:
        arena.give_up("failed_captures", f"{path.name}: the parent was not traced")
    phases = sum(
        event.get("cat") == "python_sample" and event["pid"] == parent and event["name"].endswith("_phase")
        for event in trace["traceEvents"]
    )
    return joined[0]["start_us"] / 1000, min(phases / (_WINDOW_MS * 10**6 / PHASE_NS), 1)
