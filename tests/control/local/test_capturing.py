"""Captures that begin at a set moment or a set step."""

import pytest

from tests.support import complaints
from tests.windows import await_records, run_out
from tests.worker.collectors.test_steps import LOOP

TAKE = """
    import sys
    from forksafe_prof._base import fsprof_dir
    from forksafe_prof._export.export import finish
    from forksafe_prof._native import core
    from forksafe_prof._control.local import capturing
    from forksafe_prof._control.local.capturing import Request, take_capture
    from forksafe_prof._spool import owner
    from forksafe_prof._spool.capture import StepPlan
    from forksafe_prof._spool.selection import Selection

    class Clock:  # It moves only while the capture sleeps, so a stall cannot make the start late.
        def __init__(self): self.time_ns = core.now_ns()
        def __getattr__(self, name): return getattr(core, name)
        def now_ns(self): return self.time_ns
        def sleep(self, seconds):
            _time.sleep(seconds)
            self.time_ns += round(seconds * 1e9)

    clock = capturing.core = capturing.time = owner.core = Clock()
    capturing._LEAD_IN_NS *= 10  # so that workers have something to leave out
    request = eval(f"Request(Selection(), {{'ops': True}}, 't.json', {sys.argv[1]})")
    capture, observed = take_capture(fsprof_dir.locate(), request, on_progress=lambda progress: tell("open"))
    finish(capture, observed, "t.json")
    tell("late by", capture.start_ns - request.start_ns)
"""
ON_DEMAND = """
    import forksafe_prof.auto, forksafe_prof as fp
    for _ in range(7):
        fp.step()
    tell()
    wait_for(lambda: "ops" in fp.status()["collectors"])  # the last to start
    for _ in range(50):
        fp.step()
    hear()
"""


@pytest.mark.parametrize(
    ("plan", "first", "reason"),
    [
        ("2, first=23", 23, ""),
        ("2, multiple=10", 10, ""),
        ("2, first=3, multiple=6", 12, ""),
        ("2, first=3", 8, "it was past step 3, so it began at step 8"),
    ],
)
def test_steps_begin_at_the_number_asked_for_or_the_next_multiple(lab, plan, first, reason):
    job = lab.start(ON_DEMAND)
    job.hear()
    lab.run(TAKE, f"steps=StepPlan({plan})")
    trace = lab.trace("t.json")
    assert [step["name"] for step in trace.steps()] == [f"ProfilerStep#{first + n}" for n in range(2)]
    assert "; ".join(complaints(trace.processes[job.pid])) == reason


def test_a_window_opens_at_the_moment_asked_for_and_holds_nothing_earlier(lab):
    lab.start_daemon()
    job = lab.start(LOOP, 0.001)
    job.hear()
    command = lab.start(TAKE, "duration_ns=600 * 10**9, start_ns=clock.now_ns() + 1_600_000_000")
    length_us = run_out(await_records(lab.home, [job.pid]))
    done = command.finish()
    assert done.stdout.endswith("late by 0\n") and done.stderr == ""
    bodies = lab.trace("t.json").spans(name="body")
    assert bodies and all(0 <= body["ts"] <= length_us for body in bodies)
