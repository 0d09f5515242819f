"""A fork that follows another skips the protocol's Python in the parent too, and keeps all its promises."""

import pytest

from tests.support import FREE_THREADED
from tests.worker.fork.test_nap import SLEEPY

pytestmark = pytest.mark.skipif(FREE_THREADED, reason="the shortcut needs a GIL")

# The config thread ticks once and then rests, so only the program decides which way a fork goes.
REPEATING = (
    SLEEPY
    + """
    import time, warnings
    warnings.simplefilter("error")
    worker._TICK_NS = worker._QUIET_TICK_NS = 10**15
    long_ways, hook = [], []
    probes.precede(probes.protocol.threads, "halt", lambda: long_ways.append(1))
    os.register_at_fork(before=lambda: hook and hook.pop()())  # it runs after ours

    def settle():
        fp.start()
        wait_for(lambda: lifecycle._worker._tick_ns > time.monotonic_ns() + 10**14)
        in_child(os.getpid)
        long_ways.clear()
"""
)


@pytest.mark.parametrize("other_hook", ["None", "fp.status()"])
def test_it_stops_and_restarts_the_threads_and_records_the_fork_and_the_child(lab, patient, other_hook):
    program = f"""
    with fp.trace("t.json", python="off"):
        settle()
        counts = []
        hook.append(lambda: counts.append((len(long_ways), {other_hook}, probes.thread_count())[::2]))
        tell(in_child(lambda: probes.mark("brief")))
        assert counts == [(0, 1)]
        wait_for(lambda: probes.runtime_threads() == [probes.CONFIG])
    """
    child = int(lab.run(REPEATING + program))
    trace = lab.trace("t.json")
    assert [span["name"] for span in trace.spans(pid=child)] == ["brief"]
    starts, (end,) = trace.find(cat="fork", ph="s"), trace.find(pid=child, cat="fork", ph="f")
    assert len(starts) == 2 and starts[1]["id"] == end["id"]


@pytest.mark.parametrize(
    "change",
    [
        "fp.set_role('x')",
        "fp.fork_guard().__enter__()",
        "sys.modules['gevent'] = sys",
        "multiprocessing.current_process().name = 'renamed'",
        "warnings.simplefilter('ignore'); threading.Thread(target=probes.Latch().wait, daemon=True).start()",
    ],
)
def test_a_fork_goes_the_long_way_after_a_change(lab, patient, change):
    program = f"""
    def work():
        assert fp.status()["role"] == "forked child"

    settle()
    in_child(work)
    assert not long_ways
    {change}
    in_child(work)
    assert long_ways
    """
    lab.run(REPEATING + program)


def test_another_hook_can_begin_a_capture_in_the_middle_of_it(lab, patient):
    program = """
    def begin():
        assert not long_ways
        capture.__enter__()
        counts.append(probes.thread_count())

    capture, counts = fp.trace("t.json"), []
    settle()
    hook.append(begin)
    tell(in_child(lambda: probes.mark("brief")))
    assert counts == [1] and not probes.fork_is_waiting()
    probes.await_steps(probes.SAMPLER)
    capture.__exit__()
    """
    child = int(lab.run(REPEATING + program))
    assert lab.trace("t.json").spans(pid=child, name="brief")


def test_a_thread_that_another_hook_starts_waits_for_it_before_entering_the_guard(lab, patient):
    program = """
    def guarded():
        with fp.fork_guard():
            entered.append(1)

    def begin():
        assert not long_ways
        thread.start()
        thread.join(0.1)  # time enough to go wrong

    def work():
        assert not entered

    warnings.simplefilter("ignore")
    thread, entered = threading.Thread(target=guarded), []
    settle()
    hook.append(begin)
    in_child(work)
    thread.join()
    assert entered and not probes.problems()
    wait_for(lambda: probes.runtime_threads() == [probes.CONFIG])
    """
    lab.run(REPEATING + program)


def test_a_child_whose_earlier_hook_arms_it_again_keeps_no_stray_thread(lab, patient):
    program = """
    def work():
        fp.stop()
        assert probes.thread_count() == 1

    os.register_at_fork(after_in_child=lambda: (fp.stop(), fp.start()))  # it runs before ours
    settle()
    in_child(work)
    assert not long_ways
    """
    lab.run(REPEATING + program)


def test_a_job_that_is_due_gets_its_turn_among_forks_with_no_pause(lab, patient):
    program = """
    with fp.trace("t.json", rate=1000):
        settle()
        sampler = probes.protocol.threads.jobs()[-1]
        enough = sampler.steps() + 10
        for _ in range(2000):
            in_child(os.getpid)
            if sampler.steps() >= enough:
                break
        assert sampler.steps() >= enough and not probes.problems()
    """
    lab.run(REPEATING + program)


def test_after_stop_a_child_has_no_thread_of_ours_and_can_be_armed(lab):
    program = """
    def work():
        assert probes.thread_count() == 1 and not births
        fp.start()
        assert births and fp.status()["state"] == "armed"
        wait_for(lambda: probes.runtime_threads() == [probes.CONFIG])

    births = []
    probes.precede(probes.protocol.listener, "born", lambda: births.append(1))
    fp.start()
    fp.stop()
    in_child(work)
    in_child(work)
    assert len(long_ways) == 1
    """
    lab.run(REPEATING + program)
