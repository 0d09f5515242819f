"""The sampler costs an idle worker next to nothing, gives way on a busy machine, and cannot be noticed."""

import ctypes
import fcntl
import os
import resource
import signal
import statistics
import time
from itertools import pairwise
from pathlib import Path

import pytest

from forksafe_prof._spool import layout
from tests.programs import Puppet, capture, end_capture
from tests.support import wait_for
from tests.windows import SAMPLE, await_records, run_out
from tests.worker.collectors.sampled import (
    WORK,
    Job,
    await_samples,
    find_thread,
    load_with_sampler_source,
    running_share,
)

MS_NS = 1_000_000


def sampler_task(pid):
    return wait_for(lambda: find_thread(pid, "fsprof-sampler"))


def test_idle_threads_write_nothing_and_are_not_asked_about(lab):
    program = """
    import threading
    for _ in range(500): threading.Thread(target=threading.Event().wait, daemon=True).start()
    tell()
    """
    job = Job(lab, program)
    job.hear()
    before = job.until(lambda sampled: sampled.is_idle and len(sampled.latest()) == 501)
    io = sampler_task(job.pid) / "io"
    while True:  # after a gap in its looks, the sampler reads and writes every thread anew
        reads_before, end_ns = int(io.read_text().split()[5]), before.decoder.latest_ns + 1000 * MS_NS
        after = job.until(lambda sampled, end_ns=end_ns: sampled.decoder.latest_ns > end_ns)
        if after.decoder.gaps_ns == before.decoder.gaps_ns:
            break
        before = after
    assert after.size == before.size < 300_000
    assert int(io.read_text().split()[5]) - reads_before < 50


def test_a_wait_that_is_left_only_for_moments_is_told_from_an_unbroken_one(lab):
    program = """
    import threading, time
    def tick():
        while True: time.sleep(0.05)
    def stand(): threading.Event().wait()
    for target in (tick, stand): threading.Thread(target=target, daemon=True).start()
    """
    job = Job(lab, program)

    def wakes(sampled, function):
        return [sample.since_ns for sample in sampled.inside(function) if sample.has_woken]

    def has_woken_within_a_wait(sampled):
        return any(
            before.until_ns == sample.since_ns and before.wait == "sleep" and sample.has_woken
            for before, sample in pairwise(sampled.inside("tick"))
        )

    def is_blocked(sampled):
        return any(sample.wait == "lock" and sample.frames[-1].name == "Condition.wait" for sample in sampled)

    job.until(lambda sampled: is_blocked(sampled.inside("stand")))
    since_ns = job.now().decoder.latest_ns
    sampled = job.until(lambda it: has_woken_within_a_wait(it) and max(wakes(it, "tick")) > since_ns)
    assert [time_ns for time_ns in wakes(sampled, "stand") if time_ns > since_ns] == []
    trace = job.finish()
    assert any(event["args"].get("woke_us", 0) > 1 for event in trace.find(cat="python_state"))
    assert trace.processes[job.pid]["returned"]  # from its own trace()
    assert "new" not in trace.processes[job.pid]


@pytest.mark.parametrize(
    ("end", "returned"),
    [("pass", True), ("sys.exit(3)", True), ("raise KeyboardInterrupt", False), ("os._exit(0)", False)],
)
def test_a_trace_says_that_the_program_is_new_and_whether_it_came_to_its_end(lab, end, returned):
    program = lab.script(f"import os, sys\n{end}")
    lab.fsprof("run", "-o", "t.json", "--", "sh", "-c", '"$@"; true', "sh", lab.python, program)
    (process,) = lab.trace("t.json").processes.values()
    assert (process["new"], process["returned"]) == (True, returned)


@pytest.mark.parametrize("bystanders", [0, 100])
def test_a_burst_after_long_idleness_has_its_own_stack_and_length(lab, bystanders):
    program = f"""
    import threading, time
    for _ in range({bystanders}): threading.Thread(target=threading.Event().wait, daemon=True).start()
    def burst():
        end = time.thread_time() + 0.05
        while time.thread_time() < end: work(50_000)
    def serve():
        for _ in rounds(): burst()
    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()
    """
    job = Job(lab, WORK + program, rate=500)  # with no free core, a length can be two intervals too long
    shares, right = [], pytest.approx(1, abs=0.35)
    while len(shares) < 5 and shares.count(right) < 3:  # three settle the median of five
        job.until(lambda sampled: sampled.is_idle)
        time.sleep(0.1)  # of the gap between two looks, over which the burst must not be stretched
        shares.append(running_share([job.round()], "burst"))
    assert statistics.median(shares) == right


def test_an_idle_workers_state_holds_to_the_end_of_the_window(lab):
    worker = lab.start("import forksafe_prof.auto\ntell()\nhear()")
    worker.hear()
    command = capture(lab)
    window = await_records(lab.home, [worker.pid], SAMPLE)
    await_samples(lab, worker.pid, lambda sampled: sampled.decoder.due_ns > time.monotonic_ns() + 500 * MS_NS)
    run_out(window)
    command.finish()
    trace = lab.trace("out.json")
    last, process = trace.samples(name="hear")[-1], trace.processes[worker.pid]
    if "no samples" not in process["reason"]:
        assert last["ts"] + last["dur"] == pytest.approx(process["end_us"], abs=1)


def test_the_last_stretch_of_a_killed_worker_survives(lab):
    job = Job(lab, "")

    def has_waited_long(sampled):
        """A stall of half a second ends a stretch."""
        return sampled.is_idle and sampled.samples[-1].until_ns - sampled.samples[-1].since_ns > 1001 * MS_NS

    waited = job.until(has_waited_long).inside("hear")[-1]
    os.kill(job.pid, signal.SIGKILL)
    job.program.finish(-signal.SIGKILL)
    lab.fsprof("recover", "-o", "t.json")
    assert (
        lab.trace("t.json").samples(name="hear")[-1]["dur"]
        >= (waited.until_ns - waited.since_ns) // 1000
        > 1e6
    )


def test_watching_idle_threads_neither_sends_the_program_a_signal_nor_takes_one(lab):
    program = """
    import signal
    sent = set(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT}
    signal.pthread_sigmask(signal.SIG_BLOCK, sent)
    hear()
    work(5_000_000)
    tell(signal.sigpending() == set())
    for number in sent: _os.kill(_os.getpid(), number)
    hear()
    work(5_000_000)
    tell(signal.sigpending() == sent)
    """
    job = Job(lab, WORK + program)
    for _ in range(2):
        job.now()
        job.until(lambda sampled: sampled.is_idle)
        job.tell()
        assert job.hear() == "True"


def test_the_sampler_takes_no_descriptor_of_the_programs_and_holds_none_open(lab):
    program = """
    numbers = set()
    for _ in range(200_000):
        numbers.add(fd := _os.dup(1))
        _os.close(fd)
    tell(len(numbers))
    """
    job = Job(lab, "    hear()" + program, rate=2000)
    job.until(lambda sampled: sampled.inside("hear"))
    job.tell()
    assert int(job.hear()) <= 2  # the monitor opens a file now and then
    job.until(lambda sampled: sampled.is_idle)
    held = {os.readlink(link) for link in (sampler_task(job.pid) / "fd").iterdir()}
    assert held and not held & {os.readlink(f"/proc/{job.pid}/fd/{fd}") for fd in range(3)}


STEPPED_PACE = """
#include "sample/pace.c"
/* Returns the mean of the last gaps, and the cause of any slowing. The threads' times are for 10 ms. */
uint64_t mean_gap(uint64_t late_ns, uint64_t own_ns, uint64_t ran_ns, uint64_t queued_ns,
                  uint64_t keep_ns, int *cause) {
    Pace pace;
    uint64_t now = 1, gaps_ns = 0;
    pace_begin(&pace, 10 * MS_NS, keep_ns, false, now);
    for (int i = 0; i < 2000; i++) {
        uint64_t interval_ns = pace.due_ns + late_ns - now;
        now += interval_ns;
        double scale = interval_ns / 1e7;
        Look look = {now, interval_ns, late_ns, ran_ns * scale, queued_ns * scale, own_ns, 80, ran_ns > 0};
        pace_after_look(&pace, &look);
        if (i >= 1000) gaps_ns += interval_ns;
    }
    *cause = pace.slowed_by;
    return gaps_ns / 1000;
}
"""


@pytest.fixture(scope="module")
def mean_gap_ms(tmp_path_factory):
    mean_gap = load_with_sampler_source(tmp_path_factory.mktemp("pace"), STEPPED_PACE).mean_gap
    mean_gap.restype = ctypes.c_uint64

    def step(late_ms=0, own_ms=0.05, ran_ms=10, queued_ms=0, keep_ms=0):
        cause = ctypes.c_int()
        times = (ctypes.c_uint64(round(ms * MS_NS)) for ms in (late_ms, own_ms, ran_ms, queued_ms, keep_ms))
        return mean_gap(*times, ctypes.byref(cause)) / MS_NS, cause.value

    return step


@pytest.mark.parametrize(
    ("conditions", "least_ms", "most_ms", "cause"),
    [
        ({}, 9.5, 10.5, 0),
        ({"late_ms": 2, "ran_ms": 3, "queued_ms": 7}, 9.5, 11.5, 0),
        ({"ran_ms": 0}, 990, 1010, 0),
        ({"late_ms": 60, "ran_ms": 1, "queued_ms": 9}, 80, 400, layout.SLOWED_BY_LOAD),
        ({"ran_ms": 0.1, "queued_ms": 9.9}, 40, 400, layout.SLOWED_BY_LOAD),
        ({"own_ms": 8}, 35, 170, layout.SLOWED_BY_COST),
        ({"keep_ms": 600_000}, 130, 230, layout.SLOWED_BY_RING),
    ],
    ids=["busy", "some rivals", "idle", "late wake-ups", "starved", "costly", "long ring"],
)
def test_the_gap_between_looks_follows_the_conditions(mean_gap_ms, conditions, least_ms, most_ms, cause):
    gap_ms, slowed_by = mean_gap_ms(**conditions)
    assert least_ms < gap_ms < most_ms and slowed_by == cause


def test_threads_that_come_and_go_in_an_idle_process_are_seen(lab):
    """Their starter is too brief to set off its timer."""
    program = """
    import _thread, time
    def brief():
        while time.thread_time() < 0.02: work(20_000)
    hear()
    for _ in range(20):
        _thread.start_new_thread(brief, ())
        time.sleep(0.15)
    tell()
    """
    job = Job(lab, WORK + program)
    job.until(lambda sampled: sampled.is_idle)
    job.tell(), job.hear()
    assert job.now().running_s("brief") > 0.2


def test_the_last_of_the_users_timers_and_pipe_space_are_left_to_the_program(lab):
    job = Job(lab, "", prefix=("prlimit", "--sigpending=3"))
    job.until(lambda sampled: sampled.is_idle)
    assert Path(f"/proc/{job.pid}/timers").read_text() == ""
    pipes = [link for link in (sampler_task(job.pid) / "fd").iterdir() if "pipe:" in os.readlink(link)]
    with open(os.open(pipes[0], os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        assert fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) <= max(16384, os.sysconf("SC_PAGESIZE"))


def test_a_worker_with_no_memory_left_for_the_sampler_says_so(lab):
    puppet = Puppet(lab)
    lab.start_daemon()
    puppet("connected()")
    stack_bytes = resource.prlimit(puppet.pid, resource.RLIMIT_STACK)[0]
    used_bytes = int(Path(f"/proc/{puppet.pid}/statm").read_text().split()[0]) * os.sysconf("SC_PAGESIZE")
    resource.prlimit(puppet.pid, resource.RLIMIT_AS, (used_bytes + stack_bytes + (2 << 20),) * 2)
    command = capture(lab)
    wait_for(lambda: any(b"no memory" in path.read_bytes() for path in lab.home.glob("spools/*/*-3-*.seg")))
    assert "no memory left for the sampler" in end_capture(lab, command).processes[puppet.pid]["reason"]
