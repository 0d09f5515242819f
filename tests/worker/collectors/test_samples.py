"""The sampler's stacks: whose they are, and what they hold."""

import contextlib
import itertools
import json
import os
import signal
import statistics
import sys
import time

import pytest

from forksafe_prof._spool.rings import SAMPLES, RingCopy, Unpublished
from tests.support import FREE_THREADED, wait_for
from tests.worker.collectors.sampled import ONE_CORE, WORK, Job, Sampled, median

on_any_cores = pytest.mark.parametrize("prefix", [(), ONE_CORE], ids=["all cores", "one core"])


def line_of(frame):
    with open(frame.file) as file:
        return file.readlines()[frame.line - 1].strip()


def test_every_thread_is_sampled_with_its_whole_stack_and_none_of_ours(lab):
    job = Job(
        lab,
        """
    import threading
    @forksafe_prof.span("decorated")
    def outer():
        inner()
    def inner(): hear()
    thread = threading.Thread(target=outer, name="helper")
    thread.start()
    thread.join()
    """,
    )
    sampled = job.until(
        lambda sampled: {"helper", "MainThread"} <= sampled.latest().keys() and sampled.inside("inner")
    )
    assert {sampled.names.get(sample.tid) for sample in sampled.samples} == {"helper", "MainThread"}
    assert [line_of(frame) for frame in sampled.inside("inner")[0].frames if frame.name == "outer"] == [
        "inner()"
    ]
    job.tell()
    trace = job.finish()
    (outer,), (inner,) = trace.samples(name="outer"), trace.samples(name="inner")
    assert trace.track_name(inner) == "helper samples"
    assert outer["ts"] <= inner["ts"] and inner["dur"] <= outer["dur"]
    assert not [event for event in trace.samples() if "/forksafe_prof/" in event["args"]["file"]]


@on_any_cores
def test_the_time_of_an_operator_goes_to_its_line_and_not_to_the_next_function(lab, prefix):
    program = """
    SEEN = list(range(300_000))
    def is_known(x):
        return x in SEEN
    def normalise(x):
        return x + 1
    def main():
        for i in range(40):
            is_known(-1)
            normalise(i)
    for _ in rounds(): main()
    """

    def at_line_s(one):
        return (
            sum(s.running_ns for s in one.inside("main") if line_of(s.frames[-1]) == "return x in SEEN") / 1e9
        )

    rounds = Job(lab, program, prefix=prefix).rounds(9)
    assert median(rounds, lambda one: at_line_s(one) / (one.running_s("main") or 1)) > 0.9
    assert median(rounds, lambda one: at_line_s(one) / one.used_s) > 0.6


@on_any_cores
@pytest.mark.timeout(0)
def test_sampled_shares_match_measured_ones_beside_a_call_that_releases_the_gil(lab, prefix):
    """Both phases are shorter than the switch interval: a sampler that waits for the GIL sees no Python.

    A stall spoils one round, which the median ignores.
    """
    program = """
    import hashlib, json, time
    data = bytes(200_000)
    def in_python(): work(30_000)
    def in_hashlib(): hashlib.sha256(data).digest()
    for _ in range(30):
        spent, began = {"in_python": 0, "in_hashlib": 0}, time.monotonic_ns()
        while time.monotonic_ns() < began + 100_000_000:
            for phase in (in_python, in_hashlib):
                phase_began = time.perf_counter()
                phase()
                spent[phase.__name__] += time.perf_counter() - phase_began
        tell(json.dumps([began, time.monotonic_ns(), spent["in_python"] / sum(spent.values())]))
    """
    job = Job(lab, WORK + program, rate=2000, prefix=prefix)
    rounds = [json.loads(job.hear()) for _ in range(30)]
    phases, errors = list(map(job.now().inside, ("in_python", "in_hashlib"))), []
    for began_ns, ended_ns, measured in rounds:
        in_python, in_hashlib = (
            sum(max(min(s.until_ns, ended_ns) - max(s.since_ns, began_ns), 0) for s in samples)
            for samples in phases
        )
        errors.append(in_python / (in_python + in_hashlib or 1) - measured)
    assert abs(statistics.median(errors)) < 0.1, errors


def test_a_thread_that_holds_the_gil_in_c_is_seen_at_its_line(lab):
    job = Job(
        lab,
        """
    import re
    WORDS = re.compile(r"(\\w+\\s?)+$")
    def clean(text):
        return re.match(WORDS, text)
    clean("word" * 12 + "!")
    """,
    )
    sample = job.until(lambda sampled: sampled.running_s("clean") > 0.2).inside("clean")[-1]
    assert [frame.name for frame in sample.frames] == [
        "<module>",
        "clean",
        "match" if sys.version_info < (3, 15) else "prefixmatch",
    ]
    assert line_of(sample.frames[1]).startswith("return re.match")
    assert sample.holds_gil or FREE_THREADED


def test_a_very_deep_stack_keeps_both_ends_and_says_how_much_is_cut(lab):
    job = Job(
        lab,
        """
    _sys.setrecursionlimit(10_000)
    def descend(n): return descend(n - 1) if n else hear()
    descend(1500)
    """,
    )
    sample = job.until(lambda sampled: [s for s in sampled.inside("hear") if s.wait == "pipe"]).samples[-1]
    assert (sample.frames[0].name, sample.frames[-1].name) == ("<module>", "hear")
    assert len(sample.frames) + sample.cut == 1503 and 0 < sample.cut_at < len(sample.frames)


@on_any_cores
def test_stacks_through_generators_reach_the_module(lab, prefix):
    program = """
    def numbers(n):
        for i in range(n): yield i
    def shifted(n):
        for x in numbers(n): yield x + 1
    for _ in rounds(): sum(shifted(1_500_000))
    """
    rounds = Job(lab, program, rate=1000, prefix=prefix).rounds(7)
    whole = [sample for one in rounds for sample in one.inside("numbers") if not sample.is_torn]
    assert {sample.frames[0].name for sample in whole} == {"<module>"}
    torn = median(rounds, lambda one: sum(s.running_ns for s in one.samples if s.is_torn) / 1e9 / one.used_s)
    assert torn < 0.05


def test_stacks_stay_true_when_the_tables_are_full_and_begin_again(lab):
    """Each stack spells a number in `zero` and `one`, twice. Nearly all its frames are new to the tree.

    A thread can wake while it is read, and blend two numbers. Two reads in a row that agree are no blend."""
    program = """
    import random, threading, time
    def zero(bits): return step(bits)
    def one(bits): return step(bits)
    def step(bits): return (zero, one)[bits[0]](bits[1:]) if bits else rest()
    def rest():
        time.sleep(0.002)
        time.sleep(0.002)
    def bystander(): threading.Event().wait()
    threading.Thread(target=bystander, name="bystander", daemon=True).start()
    while True: step(random.choices((0, 1), k=50) * 2)
    """
    job = Job(lab, program, rate=1000)
    wait_for(
        lambda: sum(file.stat().st_size for file in lab.home.glob("spools/*/*-3-*")) > 3 << 20, timeout_s=100
    )
    sampled = job.now()
    asleep = [sample for sample in sampled.inside("rest") if sample.wait == "sleep" and not sample.is_torn]
    reads = [[frame.name for frame in one.frames if frame.name in ("zero", "one")] for one in asleep]
    confirmed = [bits for bits, following in itertools.pairwise(reads) if bits == following]
    assert confirmed and all(bits[:50] == bits[50:] for bits in confirmed)
    assert sampled.latest()["bystander"] == sampled.inside("bystander")[-1]


def test_a_parent_that_forks_all_the_time_is_sampled(lab):
    program = """
    def between_forks(): work(500_000)
    for _ in range(5000):
        between_forks()
        if not (pid := _os.fork()): _os._exit(0)
        _os.waitpid(pid, 0)
    """
    Job(lab, WORK + program).until(lambda sampled: sampled.running_s("between_forks") > 0.2)


def test_the_time_in_which_a_process_was_stopped_has_no_samples_and_is_named(lab):
    job = Job(lab, "")
    before = job.until(lambda sampled: sampled.inside("hear"))
    os.kill(job.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, job.pid, os.WSTOPPED)
    stopped_ns = time.monotonic_ns()
    time.sleep(1.5)  # the gap itself
    os.kill(job.pid, signal.SIGCONT)
    after = job.now()
    assert len(after.samples) > len(before.samples)
    assert not [s for s in after.samples if s.since_ns < stopped_ns + 500_000_000 < s.until_ns]
    assert "no samples for " in job.finish().processes[job.pid]["reason"]


def test_a_process_that_has_started_another_program_says_that_its_samples_end(lab):
    program = """
        import forksafe_prof.auto
        tell()
        hear()
        _os.execvp("cat", ["cat"])
    """
    worker = lab.start(program)
    worker.hear()
    command = lab.start_fsprof("trace", "-d", "60", "-o", "t.json")
    wait_for(lambda: list(lab.home.glob(f"spools/*/{worker.pid}-*-3-0.seg")))
    worker.tell()
    wait_for(lambda: os.readlink(f"/proc/{worker.pid}/exe").endswith("/cat"))
    time.sleep(1)  # the gap itself
    command.process.send_signal(signal.SIGINT)
    command.finish(code=None)
    trace = lab.trace("t.json")
    process = trace.processes[worker.pid]
    assert "no samples in its last" in process["reason"] or process["outcome"] == "exited"
    assert all(
        event["ts"] + event["dur"] < trace.data["fsprof"]["duration_us"] - 900_000
        for event in trace.samples()
    )


def test_each_chunk_of_a_ring_can_be_read_alone(lab):
    program = """
        import random, threading, time, forksafe_prof.auto
        def zero(depth): return step(depth)
        def one(depth): return step(depth)
        def step(depth): return random.choice((zero, one))(depth - 1) if depth else time.sleep(0.02)
        def wander():
            while True: step(100)
        def bystander(): threading.Event().wait()
        for target in (bystander, *[wander] * 4):
            threading.Thread(target=target, name=target.__name__, daemon=True).start()
        tell()
        hear()
    """
    lab.start(program, env={"FSPROF_FLIGHT": "1s"}).hear()

    def has_turned():
        with contextlib.suppress(Unpublished):
            rings = [RingCopy(str(path)) for path in lab.home.glob("flight/*.ring")]
            return rings and len(rings[0].lanes[SAMPLES]) >= 3 and rings[0]

    ring = wait_for(has_turned)
    sampled = Sampled(ring.records(ring.lanes[SAMPLES][1]))
    assert sampled.inside("wander")
    assert {sampled.names[sample.tid] for sample in sampled.inside("bystander")} == {"bystander"}


def test_python_off_keeps_spans_and_says_why_there_are_no_samples(lab):
    trace = lab.record(
        "import forksafe_prof, time\nwith forksafe_prof.span('s'): time.sleep(0.1)", "--python", "off"
    )
    (process,) = trace.processes.values()
    assert (len(trace.spans()), trace.samples()) == (1, [])
    assert process["collectors"]["python"] == "switched off by the python option"
