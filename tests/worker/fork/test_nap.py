"""A child of a plain parent puts off our Python code. Nobody must be able to tell, but by the time saved."""

from pathlib import Path

import pytest

from tests.control.dynolog.peers import unshared
from tests.programs import capture, end_capture
from tests.support import wait_for

# The parent's plan is stretched, so that a child wakes only when the program makes it.
SLEEPY = """
    import gc, multiprocessing, os, sys, threading, forksafe_prof as fp, probes
    from forksafe_prof._worker import lifecycle, worker
    worker._CHILD_DELAY_NS = 10**15
    probes.be_patient()  # the child of a fork that overran does not nap

    def is_napping():
        current = lifecycle._worker
        return not current or current.identity.pid != os.getpid()

    def in_child(action):
        if pid := os.fork():
            probes.reap(pid)
            return pid
        action()
        os._exit(0)
"""


def test_a_child_that_never_wakes_is_in_the_trace_with_its_spans_collections_and_fork(lab):
    program = """
    def brief():
        with fp.span("brief"):
            gc.collect()
        assert is_napping()

    with fp.trace("t.json", python="off"):
        tell(os.getpid(), in_child(brief))
    """
    parent, child = map(int, lab.run(SLEEPY + program).split())
    trace = lab.trace("t.json")
    process = trace.processes[child]
    assert (process["ppid"], process["role"], process["outcome"]) == (parent, "forked child", "traced")
    assert process["collectors"]["gc"] == "ok" and process["job"] == trace.processes[parent]["job"]
    assert [span["name"] for span in trace.spans(pid=child)] == ["brief"]
    assert trace.find(pid=child, cat="gc") and trace.find(pid=child, cat="fork", ph="f")


def test_a_child_that_wakes_in_a_span_is_one_process_with_its_own_role(lab):
    program = """
    def work():
        with fp.span("across"):
            assert is_napping()
            assert fp.status()["state"] == "recording" and not is_napping()
        fp.stop()
        assert probes.thread_count() == 1

    with fp.trace("t.json", python="off"):
        child = multiprocessing.get_context("fork").Process(target=work, name="loader")
        child.start(); child.join()
        tell(child.pid, child.exitcode)
    """
    child, code = map(int, lab.run(SLEEPY + program).split())
    trace = lab.trace("t.json")
    assert code == 0 and len(trace.processes) == 2 and trace.processes[child]["role"] == "loader"
    assert [(span["name"], span.get("args", {})) for span in trace.spans()] == [("across", {})]


@pytest.mark.parametrize("waker", ["in_child(is_napping)", "fp.set_role('x')", "fp.fork_guard().__enter__()"])
def test_whatever_needs_the_runtime_wakes_it_and_the_alarm_is_gone_at_a_fork(lab, waker):
    program = f"""
    import warnings
    warnings.simplefilter("error")

    def work():
        assert is_napping()
        {waker}
        assert not is_napping()
        in_child(os.getpid)

    fp.start()
    in_child(work)
    """
    lab.run(SLEEPY + program)


def test_threads_that_wake_it_together_all_find_it_awake(lab):
    program = """
    def work():
        barrier, seen = threading.Barrier(8), []
        ask = lambda: (barrier.wait(), seen.append((fp.status()["role"], is_napping())))
        threads = [threading.Thread(target=ask) for _ in range(8)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        assert seen == [("forked child", False)] * 8 and not fp.status()["problems"]

    sys.setswitchinterval(1e-5)
    fp.start()
    for _ in range(10):
        in_child(work)
    """
    lab.run(SLEEPY + program)


def test_a_capture_that_the_parent_has_not_seen_yet_wakes_the_child_before_its_first_line(lab):
    program = """
    from forksafe_prof._spool import owner, selection

    def work():
        assert not is_napping() and lifecycle._worker.captures.recording

    def announce():  # the parent's threads have left by now
        captures.append(owner.begin(os.environ["FSPROF_DIR"], selection.Selection(), {}, "t.json"))

    captures = []
    fp.start()
    probes.precede(probes.protocol.listener, "settled", announce)
    in_child(work)
    assert len(captures) == 1
    """
    lab.run(SLEEPY + program)


def test_the_alarm_wakes_a_child_that_calls_nothing_and_leaves(lab):
    program = """
    def work():
        wait_for(lambda: not is_napping() and lifecycle._worker.client.is_registered)
        wait_for(lambda: probes.thread_count() == 2)
        assert len(probes.sockets()) == 1

    worker._CHILD_DELAY_NS = 10**7
    fp.start()
    wait_for(probes.connected)
    in_child(work)
    """
    lab.start_daemon()
    lab.run(SLEEPY + program)


def test_the_alarm_calls_nothing_that_the_child_has_put_in_the_place_of_os(lab):
    program = """
    def work():
        wait_for(lambda: "fsprof-alarm" in map(probes.thread_name, tasks()))
        pid, calls, kept = os.getpid(), [], vars(os).copy()
        for name in ("getpid", "getppid", "stat", "fsencode"):
            setattr(os, name, lambda *args, name=name: calls.append(name) or 7)
        probes.precede(worker.Worker, "_work", lambda: vars(os).update(kept))
        gate.open()
        wait_for(lambda: os.stat is kept["stat"] or calls)
        assert not calls, calls
        assert lifecycle._worker.identity.pid == pid and fp.status()["state"] == "recording"

    tasks = lambda: [f"/proc/self/task/{task}" for task in os.listdir("/proc/self/task")]
    gate = probes.Latch()
    probes.precede(probes.protocol.listener, "born", gate.wait)
    worker._CHILD_DELAY_NS = 10**7
    with fp.trace("t.json", python="off"):
        in_child(work)
    """
    lab.run(SLEEPY + program)


def test_a_child_that_changes_its_root_before_it_wakes_goes_on_recording(lab):
    program = """
    def work():
        assert is_napping()
        os.chroot(".")
        fp.set_role("jailed")
        probes.mark("inside")

    with fp.trace("t.json", python="off"):
        tell(in_child(work))
        probes.mark("later")
    """
    child = int(lab.spawn(*unshared("--mount"), lab.python, lab.script(SLEEPY + program)).finish().stdout)
    trace = lab.trace("t.json")
    assert [span["name"] for span in trace.spans(pid=child)] == ["inside"]
    assert trace.processes[child]["role"] == "jailed"
    assert trace.spans(name="later")  # it did not take the owner for dead, for want of /proc


def test_a_child_in_a_new_pid_namespace_does_not_pass_for_pid_1_of_its_parents(lab):
    program = """
    import ctypes
    CLONE_NEWPID = 0x20000000

    def work():
        assert os.getpid() == 1
        probes.mark("elsewhere")

    with fp.trace("t.json", python="off"):
        assert ctypes.CDLL(None).unshare(CLONE_NEWPID) == 0
        in_child(work)
    """
    lab.spawn(*unshared("--mount"), lab.python, lab.script(SLEEPY + program)).finish()
    assert 1 not in lab.trace("t.json").processes


def test_a_parent_that_forked_and_then_blocks_lets_go_of_the_capture(lab):
    """Free-threaded Python frees an object only once the thread that made it runs again."""
    job = lab.start("""
        import os, forksafe_prof.auto, forksafe_prof as fp, probes
        tell()
        wait_for(lambda: fp.status()["state"] == "recording" and fp.status()["collectors"].get("gpu"))
        probes.reap(probes.fork())
        tell()
        hear()
    """)
    job.hear()
    command = capture(lab)
    job.hear()
    end_capture(lab, command)
    wait_for(lambda: f"{lab.home}/spools" not in Path(f"/proc/{job.pid}/maps").read_text())
