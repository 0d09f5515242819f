"""The owner runs rounds of thinning beside a capture, in a process that the job never notices."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from forksafe_prof._base import procfs
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._control.local import thinning
from forksafe_prof._control.local.thinning import Pace, Thinning
from forksafe_prof._spool import owner
from forksafe_prof._spool.selection import Selection
from tests.cli.runs import state
from tests.support import wait_for


def test_rounds_come_every_15_s_or_less_often_if_they_are_costly_and_sooner_if_room_is_short():
    pace = Pace()
    pace.note_round(0, 100 * MS_NS, 0.1, has_removed=True)
    assert not pace.is_due(14 * SECOND_NS, 0.4) and pace.is_due(15 * SECOND_NS, 0.4)
    assert not pace.is_due(300 * MS_NS, 0.6) and pace.is_due(400 * MS_NS, 0.6)
    pace.note_round(0, 3 * SECOND_NS, 0.6, has_removed=False)
    assert not pace.is_due(99 * SECOND_NS, 0.6) and pace.is_due(100 * SECOND_NS, 0.6)
    assert pace.is_due(12 * SECOND_NS, 0.65)


def test_only_a_round_that_is_starved_and_needed_is_given_up():
    pace = Pace()
    assert not pace.gives_up_on(0, 14 * SECOND_NS, 0, 0.4)
    assert not pace.gives_up_on(0, 20 * SECOND_NS, 15 * SECOND_NS, 0.9) and pace.may_yield(SECOND_NS, 0.9)
    assert pace.gives_up_on(0, 15 * SECOND_NS, SECOND_NS, 0.4) and pace.gives_up_on(0, SECOND_NS, 0, 0.7)
    assert not pace.may_yield(SECOND_NS, 0.7) and pace.may_yield(SECOND_NS, 0.4)
    assert pace.may_yield(61 * SECOND_NS, 0.7)


# Its rounds wait for the spool's lock, which it holds.
HELD_UP = """
    import fcntl, os
    from forksafe_prof._control.local.thinning import Thinning
    from forksafe_prof._spool import owner
    from forksafe_prof._spool.selection import Selection
    capture = owner.begin(os.environ["FSPROF_DIR"], Selection(), {}, "")
    capture.control.adjust(int(0.7 * capture.budget_bytes()), 0, 0)
    fcntl.flock(lock := os.open(capture.path, os.O_RDONLY), fcntl.LOCK_EX)
    os.set_inheritable(lock, True)
    if not os.fork():
        _time.sleep(100)  # so that the lock outlasts the owner
    thinning = Thinning(capture, tell)
    for now_ns in (0, 10**11):
        thinning.advance(now_ns)
        tell(*thinning.pids)
        hear()
"""


def test_a_round_keeps_out_of_the_jobs_way_is_replaced_if_starved_and_dies_with_its_owner(lab):
    running = lab.start(HELD_UP)
    first = psutil.Process(int(running.hear()))
    assert first.nice() == min(os.nice(0) + 10, 19)
    wait_for(lambda: first.num_threads() > 1)
    assert procfs.ProcessInfo(first.pid).is_fsprof
    links = [os.readlink(f"/proc/{first.pid}/fd/{number}") for number in range(3)]
    assert not {os.readlink(f"/proc/{running.pid}/fd/{number}") for number in range(3)}.intersection(links)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        first.send_signal(number)
    blocked = int(Path(f"/proc/{first.pid}/status").read_text().partition("SigBlk:")[2].split()[0], 16)
    assert blocked & 1 << signal.SIGTERM - 1
    running.tell()
    second = psutil.Process(int(running.hear()))  # and not a line on a failure
    assert second.nice() == os.nice(0) and state(first.pid) is None
    running.process.kill()
    wait_for(lambda: state(second.pid) is None)


@pytest.mark.parametrize("fault", ["module", "interpreter"])
def test_a_failure_is_told_once(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(*((thinning, "_MODULE") if fault == "module" else (sys, "executable")), "missing")
    capture = owner.begin(str(tmp_path / "home"), Selection(), {}, "")
    capture.control.adjust(int(0.7 * capture.budget_bytes()), 0, 0)
    told = []
    rounds = Thinning(capture, told.append)
    for minute in range(2):
        rounds.advance(minute * 60 * SECOND_NS)
        wait_for(lambda: rounds.advance(0) or not rounds.pids)
    assert len(told) == 1 and told[0].startswith("a round of thinning the spool failed")


# Each worker waits at a new line all the time, so that each sample takes room.
WORKERS = """
    import os, sys, time, forksafe_prof as fp
    from forksafe_prof._spool import layout
    from forksafe_prof._worker import lifecycle
    def work(is_done):
        while not is_done():
            time.sleep(0.001)
            time.sleep(0.001)
            for _ in range(30 * ("flood" in sys.argv)):
                with fp.span("short"): pass
    def first(): work(at_least(300))
    def last(): work(at_least(300))
    def at_least(rounds):
        return iter([False] * rounds + [True]).__next__
    def main(has_outgrown):
        capture = wait_for(lambda: lifecycle.current_worker().recording).capture
        for _ in range(2):
            if not os.fork():
                with fp.span("whole"):
                    first()
                    work(lambda: has_outgrown(capture))
                    last()
                os._exit(0)
        os.wait(), os.wait()
"""


def check_both_ends(trace):
    workers = [process for process in trace.processes.values() if "forked" in process]
    assert not any("fsprof.unfinished" in span["args"] for span in trace.spans())
    assert len(workers) == 2 and len(trace.processes) == 3
    assert "stopped early" not in trace.data["fsprof"]["hosts"][0]["reason"]
    for process in workers:
        samples = trace.samples(pid=process["pid"])
        length_us = process["end_us"] - process["start_us"]
        assert samples[0]["ts"] < process["start_us"] + length_us / 2
        assert max(each["ts"] + each["dur"] for each in samples) > process["end_us"] - length_us / 4


@pytest.mark.parametrize("flood", ["flood", ""])
def test_a_run_that_outgrows_max_size_has_both_its_ends(lab, flood):
    program = lab.script(WORKERS + "    main(lambda capture: os.path.exists('enough'))")
    flags = "--max-size", "300KB", "--rate", "1000", "-o", "t.json"
    running = lab.start_fsprof("run", *flags, "--", lab.python, program, flood)
    wait_for(lambda: ("are now left out" if flood else "are now kept coarser") in running.stderr, 100)
    (lab.folder / "enough").touch()
    said = running.finish().stderr
    trace = lab.trace("t.json")
    check_both_ends(trace)
    assert trace.find(name="left out: short" if flood else "coarse samples")
    lines = [line for line in said.splitlines() if line.startswith("fsprof: ")]
    assert len(lines) == len(set(lines))


@pytest.mark.parametrize("flood", ["flood", ""])
def test_a_trace_block_that_outgrows_max_size_has_both_its_ends(lab, flood):
    program = """
    with fp.trace("t.json", max_size="200KB", rate=1000):
        main(lambda capture: capture.shortages() & layout.SHORTAGE_OF_SAMPLES)
    """
    lab.run(WORKERS + program, flood, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    check_both_ends(lab.trace("t.json"))
