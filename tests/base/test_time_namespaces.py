"""A time namespace shifts a process's monotonic and boot clocks. All processes still share one timeline."""

import json
import os
import subprocess
import time

import pytest

from forksafe_prof._native import core
from tests.support import complaints

# Seconds for the monotonic clock and for the boot clock. Neither may go below zero.
SHIFTS = {"none": (0, 0), "ahead": (90_000, 7), "behind": (-20, 50_000)}
PAIRS = [("none", "ahead"), ("none", "behind"), ("ahead", "none"), ("behind", "ahead")]

SHIFT_CHILDREN = """
    import ctypes, os, sys
    def shift_children(offsets):
        assert ctypes.CDLL(None).unshare(0x80) == 0
        with open("/proc/self/timens_offsets", "w") as file:
            file.write(offsets)
"""
STEPPING = """
    import threading, time
    import forksafe_prof as fp

    def rest_here():
        tell(); hear(); _os._exit(0)

    wait_for(lambda: fp.status()["connected"])
    threading.Thread(target=rest_here).start()
    while True:
        with fp.span("work", before_ns=time.time_ns()):
            time.sleep(0.005)
        fp.step()
"""


@pytest.fixture(autouse=True)
def _needs_time_namespaces():
    if os.geteuid() or subprocess.run([*inside("behind"), "true"], capture_output=True).returncode:
        pytest.skip("it needs root, and time namespaces")


def inside(name):
    monotonic_s, boot_s = SHIFTS[name]
    return "unshare", "--time", f"--monotonic={monotonic_s}", f"--boottime={boot_s}", "--fork"


def fsprof(lab, name, *args):
    return lab.spawn(*inside(name), lab.python, "-m", "forksafe_prof", *args).finish().stdout


def assert_on_the_time_of_day(trace, spans):
    """Each span began after the time of day in its argument, and before that in the next one's."""
    slack_ns = 50_000_000
    began_ns = [trace.data["baseTimeNanoseconds"] + 1000 * span["ts"] for span in spans]
    told_ns = [span["args"]["before_ns"] for span in spans] + [time.time_ns()]
    assert spans
    for index, each_ns in enumerate(began_ns):
        assert told_ns[index] - slack_ns < each_ns < told_ns[index + 1] + slack_ns


@pytest.mark.parametrize("ours", ["none", "ahead"])
def test_a_run_has_children_that_were_forked_or_started_into_other_namespaces(lab, ours):
    program = f"""
    import subprocess, time
    import forksafe_prof as fp

    def mark(name):
        with fp.span(name, before_ns=time.time_ns()): pass

    mark(sys.argv[1])
    if sys.argv[1] == "first":
        for name, offsets in ("forked ahead", "monotonic 7000 5"), ("forked behind", "monotonic -20 5"):
            shift_children(offsets)
            if not os.fork():
                mark(name)
                os._exit(0)
            os.wait()
        subprocess.run([*{inside("ahead")}, sys.executable, sys.argv[0], "started"])
        mark("last")
    """
    script = lab.script(SHIFT_CHILDREN + program)
    fsprof(lab, ours, "run", "--python", "calls", "-o", "t.json", "--", lab.python, script, "first")
    trace = lab.trace("t.json")
    names = ["first", "forked ahead", "forked behind", "started", "last"]
    assert [span["name"] for span in trace.spans()] == names
    assert_on_the_time_of_day(trace, trace.spans())
    assert all(0 <= span["ts"] <= trace.data["fsprof"]["duration_us"] for span in trace.spans())
    assert [process["outcome"] for process in trace.processes.values()] == ["traced"] * 4


@pytest.mark.parametrize(("ours", "jobs"), PAIRS)
def test_a_job_in_another_namespace_is_listed_asked_traced_and_snapshotted(lab, ours, jobs):
    lab.start_daemon()
    env = {"FSPROF": "1", "FSPROF_FLIGHT": "10m"}
    job = lab.spawn(*inside(jobs), lab.python, lab.script(STEPPING), env=env)
    job.hear()
    (worker,) = json.loads(fsprof(lab, ours, "ps", "--json"))
    assert worker["state"] == "armed"
    assert "rest_here" in fsprof(lab, ours, "stacks", "--pid", worker["pid"])

    fsprof(lab, ours, "trace", "--pid", worker["pid"], "--steps", "3", "-o", "t.json")
    trace = lab.trace("t.json")
    (process,) = trace.processes.values()
    assert (process["outcome"], complaints(process), len(trace.steps())) == ("traced", [], 3)
    assert_on_the_time_of_day(trace, trace.spans(name="work"))

    fsprof(lab, ours, "snapshot", "--pid", worker["pid"], "-o", "past.json")
    past = lab.trace("past.json")
    assert_on_the_time_of_day(past, past.spans(name="work"))


def test_a_process_that_started_before_our_boot_clocks_zero_keeps_its_start(lab):
    program = """
    from forksafe_prof._base import procfs
    pid = int(_sys.argv[1])
    start_ns = procfs.stat(pid).start_ns
    tell(start_ns, procfs.is_alive(pid, start_ns + 10**8), procfs.is_alive(pid, start_ns - 10**8))
    """
    command = lab.python, lab.script(program), os.getpid()
    shift = f"--boottime=-{int(time.clock_gettime(time.CLOCK_BOOTTIME))}"
    time_ns, *alive = lab.spawn("unshare", "--time", shift, "--fork", *command).hear().split()
    assert abs(int(time_ns) - int(lab.spawn(*command).hear().split()[0])) < 10**8
    assert alive == ["True", "False"]


@pytest.mark.parametrize("own", ["none", "ahead"])
def test_an_import_after_unshare_does_not_take_the_childrens_clock_for_its_own(lab, own):
    program = """
    shift_children("monotonic 7000 0")
    from forksafe_prof._native import core
    tell(core.now_ns())
    """
    before_ns = core.now_ns()
    job = lab.spawn(*inside(own) * (own != "none"), lab.python, lab.script(SHIFT_CHILDREN + program))
    assert before_ns < int(job.hear()) < core.now_ns()


def test_a_process_that_enters_a_namespace_from_c_and_then_arms_is_on_the_timeline(lab):
    program = """
    import forksafe_prof
    from forksafe_prof._native import core
    shift_children("monotonic 7000 0")
    assert ctypes.CDLL(None).setns(os.open("/proc/self/ns/time_for_children", os.O_RDONLY), 0) == 0
    forksafe_prof.start()
    tell(core.now_ns())
    """
    before_ns = core.now_ns()
    assert before_ns < int(lab.start(SHIFT_CHILDREN + program).hear()) < core.now_ns()


def test_a_wait_sleeps_although_its_deadline_is_past_by_the_namespaces_clock(lab):
    program = """
    import threading
    from forksafe_prof._native import core

    waiter = threading.Thread(target=core.FutexEvent().wait, args=(0, core.now_ns() + 10**12), daemon=True)
    waiter.start()
    clock = _time.pthread_getcpuclockid(waiter.ident)
    def stands_still():
        before_ns = _time.clock_gettime_ns(clock)
        _time.sleep(0.1)
        return _time.clock_gettime_ns(clock) == before_ns
    wait_for(stands_still)
    """
    lab.spawn(*inside("ahead"), lab.python, lab.script(program)).finish()
