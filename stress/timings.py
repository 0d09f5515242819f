"""The two measurements of time. Only a timed run holds them to their limits, and there they run alone.

A virtual machine can lose its cores for longer than these margins.
tests/worker/fork/test_parent_threads.py checks the same promises with no clock.
"""

import json
import signal
import time

from stress import preload
from stress.audit import Ledger
from stress.job.cadence import PHASE_NS
from stress.supervisor import Supervisor

_FORK_MARGIN_MS = 50
_LONGEST_EXIT_MS = 1000
_FORKS_IN_WINDOW = 200
_LONGEST_ANSWER_MS = 200
_LEAST_PHASES_SEEN = 0.8


def _at_most(supervisor: Supervisor, figure: str, limit: float) -> None:
    value = supervisor.tally.figures[figure]
    supervisor.tally.miss("missed_targets", f"{figure} is {value:.1f}, above {limit:g}", int(value > limit))


def stuck(supervisor: Supervisor, thread: str) -> None:
    tally = supervisor.tally
    if tally.mode == "armed":
        supervisor.start_daemon()
    supervisor.start_job("stuck", thread, mode=tally.mode, LD_PRELOAD=str(preload.build(supervisor.folder)))
    supervisor.finish_job()
    figures = json.loads((supervisor.folder / "figures").read_text())
    tally.miss("crashes", "a child of the stuck parent did not exit cleanly", figures.pop("crashes"))
    tally.figures |= figures
    if supervisor.options.is_timed:
        _at_most(supervisor, "first_fork_ms", figures["deadline_ms"] + _FORK_MARGIN_MS)
        # A later fork that waited for the stuck thread again would take longer than this.
        _at_most(supervisor, "slowest_later_fork_ms", figures["deadline_ms"])
        _at_most(supervisor, "exit_ms", _LONGEST_EXIT_MS)
    supervisor.check_output()
    supervisor.check_leftovers()


def cadence(supervisor: Supervisor, triggers: int) -> None:
    tally = supervisor.tally
    supervisor.start_daemon()
    supervisor.make_forks_wait()
    supervisor.start_job("cadence", mode="armed")
    parent, began = supervisor.await_marker("warm"), time.monotonic()
    answers = [answer for number in range(triggers) if (answer := _trigger(supervisor, parent, number))]
    supervisor.mark("leave")
    elapsed_ms = (time.monotonic() - began) * 1000
    supervisor.finish_job()
    Ledger(supervisor.folder / "ledger").count(tally)
    tally.figures["fork_period_ms"] = elapsed_ms / max(tally.counts["forks"], 1)
    if answers:
        tally.figures["slowest_answer_ms"] = max(answer_ms for answer_ms, _ in answers)
        tally.figures["least_phases_sampled"] = seen = min(share for _, share in answers)
        is_starved = seen < _LEAST_PHASES_SEEN if supervisor.options.is_timed else not seen
        tally.miss("missed_targets", f"only {seen:.0%} of the phases were sampled", int(is_starved))
    if supervisor.options.is_timed:
        _at_most(supervisor, "slowest_answer_ms", _LONGEST_ANSWER_MS)
    supervisor.check_output()
    supervisor.check_leftovers()


def _count_forks(supervisor: Supervisor) -> int:
    return (supervisor.folder / "ledger").read_bytes().count(b"\nfork .")


def _trigger(supervisor: Supervisor, parent: int, number: int) -> tuple[float, float] | None:
    """How long the parent took to join, and the share of its phases that samples show.

    Sampled time would prove nothing: one late sample is weighted to cover the whole gap before it.
    """
    path, stalls = supervisor.folder / f"trigger{number}.json", supervisor.clock.stalls
    cli = supervisor.fsprof("trace", "--pid", parent, "-d", "10m", "-o", path)
    supervisor.wait(lambda: supervisor.has_joined(parent) or cli.poll() is not None)
    joined_ns, enough = time.monotonic_ns(), _count_forks(supervisor) + _FORKS_IN_WINDOW
    supervisor.wait(lambda: _count_forks(supervisor) >= enough or cli.poll() is not None)
    phases = (time.monotonic_ns() - joined_ns) / PHASE_NS
    was_open = cli.poll() is None
    cli.send_signal(signal.SIGINT)
    # 3: a child ended before it could record.
    if (status := supervisor.finish(cli)) not in (0, 3):
        if not (was_open or supervisor.options.is_timed) and supervisor.clock.stalls > stalls:
            supervisor.tally.counts["empty_captures"] += 1  # the stall made the daemon answer too late
            return None
        supervisor.give_up("failed_captures", f"{path.name}: the command exited {status}")
    supervisor.tally.counts["captures"] += 1
    trace = json.loads(path.read_bytes())
    joined = [p for p in trace["fsprof"]["processes"] if p["os_pid"] == parent and p["outcome"] == "traced"]
    if not joined:
        supervisor.give_up("failed_captures", f"{path.name}: the parent was not traced")
    sampled = sum(
        event.get("cat") == "python_sample" and event["pid"] == parent and event["name"].endswith("_phase")
        for event in trace["traceEvents"]
    )
    return joined[0]["start_us"] / 1000, min(sampled / phases, 1)
