"""A forked child records from its first line, however soon it ends and wherever it goes."""

from pathlib import Path

from tests.control.dynolog.peers import unshared
from tests.programs import capture, end_capture
from tests.support import FREE_THREADED, wait_for

FORKING = """
    import gc, multiprocessing, os, forksafe_prof as fp, probes

    def in_child(action):
        if pid := os.fork():
            probes.reap(pid)
            return pid
        action()
        os._exit(0)
"""


def test_a_child_that_ends_at_once_is_in_the_trace_with_its_spans_collections_and_fork(lab):
    program = """
    def brief():
        with fp.span("brief"):
            gc.collect()

    with fp.trace("t.json", python="off"):
        tell(os.getpid(), in_child(brief))
    """
    parent, child = map(int, lab.run(FORKING + program).split())
    trace = lab.trace("t.json")
    process = trace.processes[child]
    assert (process["ppid"], process["role"], process["outcome"]) == (parent, "forked child", "traced")
    assert process["collectors"]["gc"] == "ok" and process["job"] == trace.processes[parent]["job"]
    assert [span["name"] for span in trace.spans(pid=child)] == ["brief"]
    assert trace.find(pid=child, cat="gc") and trace.find(pid=child, cat="fork", ph="f")


def test_a_child_that_stops_itself_is_one_process_with_its_own_role(lab):
    program = """
    def work():
        with fp.span("across"):
            assert fp.status()["state"] == "recording"
        fp.stop()
        assert probes.thread_count() == 1

    with fp.trace("t.json", python="off"):
        child = multiprocessing.get_context("fork").Process(target=work, name="loader")
        child.start(); child.join()
        tell(child.pid, child.exitcode)
    """
    child, code = map(int, lab.run(FORKING + program).split())
    trace = lab.trace("t.json")
    assert code == 0 and len(trace.processes) == 2 and trace.processes[child]["role"] == "loader"
    assert [(span["name"], span.get("args", {})) for span in trace.spans()] == [("across", {})]


def test_a_capture_that_the_parent_has_not_seen_yet_is_joined_by_the_child_before_its_first_line(lab):
    program = """
    from forksafe_prof._spool import owner, selection

    def work():
        assert fp.status()["state"] == "recording"

    def announce():  # the parent's threads have left by now
        captures.append(owner.begin(os.environ["FSPROF_DIR"], selection.Selection(), {}, "t.json"))

    captures = []
    fp.start()
    probes.precede(probes.protocol.guard, "acquire_exclusive", announce)
    in_child(work)
    assert len(captures) == 1
    """
    lab.run(FORKING + program)


def test_a_child_that_changes_its_root_goes_on_recording(lab):
    program = """
    def work():
        os.chroot(".")
        fp.set_role("jailed")
        probes.mark("inside")

    with fp.trace("t.json", python="off"):
        tell(in_child(work))
        probes.mark("later")
    """
    child = int(lab.spawn(*unshared("--mount"), lab.python, lab.script(FORKING + program)).finish().stdout)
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
    lab.spawn(*unshared("--mount"), lab.python, lab.script(FORKING + program)).finish()
    assert 1 not in lab.trace("t.json").processes


def test_a_parent_that_forked_and_then_blocks_lets_go_of_the_capture(lab):
    """Free-threaded Python frees an object only once the thread that made it runs again. So there the main
    thread, which joined the capture, keeps the small control file mapped until then.
    """
    job = lab.start("""
        import os, forksafe_prof.auto, forksafe_prof as fp, probes
        tell()
        wait_for(lambda: fp.status()["state"] == "recording" and fp.status()["collectors"].get("gpu"))
        probes.reap(probes.fork())
        tell()
        hear()
        hear()
    """)

    def mapped():
        paths = Path(f"/proc/{job.pid}/maps").read_text().split()
        return {Path(path).name for path in paths if path.startswith(f"{lab.home}/spools")}

    job.hear()
    command = capture(lab)
    job.hear()
    end_capture(lab, command)
    if FREE_THREADED:
        wait_for(lambda: mapped() <= {"control"})
        job.tell()
    wait_for(lambda: not mapped())


def test_another_fork_hook_can_begin_a_capture_in_the_middle_of_a_fork(lab):
    program = """
    def begin():
        capture.__enter__()
        counts.append(probes.thread_count())

    capture, counts = fp.trace("t.json"), []
    os.register_at_fork(before=begin)  # it runs after ours
    fp.start()
    tell(in_child(lambda: probes.mark("brief")))
    assert counts == [1] and not probes.fork_is_waiting()
    probes.await_callbacks(probes.SAMPLER)
    capture.__exit__()
    """
    child = int(lab.run(FORKING + program))
    assert lab.trace("t.json").spans(pid=child, name="brief")


def test_a_child_whose_earlier_hook_arms_it_again_keeps_no_stray_thread(lab):
    program = """
    def work():
        fp.stop()
        assert probes.thread_count() == 1

    os.register_at_fork(after_in_child=lambda: (fp.stop(), fp.start()))  # it runs before ours
    fp.start()
    in_child(work)
    """
    lab.run(FORKING + program)


def test_after_stop_a_child_has_no_thread_of_ours_and_can_be_armed(lab):
    program = """
    def work():
        assert probes.thread_count() == 1 and fp.status()["state"] == "off"
        fp.start()
        assert fp.status()["state"] == "armed"
        wait_for(lambda: probes.runtime_threads() == [probes.MONITOR])

    fp.start()
    fp.stop()
    in_child(work)
    """
    lab.run(FORKING + program)


def test_a_child_forked_by_the_handler_of_a_signal_that_came_in_a_fork_starts_its_collectors(lab):
    """The handler runs in one of our pending calls, and the call that restarts our threads is behind it."""
    program = """
    import signal

    def work():
        assert fp.status()["collectors"].get("gc") == "ok"

    children, left = [], [signal.SIGUSR1]
    signal.signal(signal.SIGUSR1, lambda *args: children.append(in_child(work)))
    with fp.trace("t.json", python="calls"):
        probes.precede(probes.core, "halt_threads", lambda: left and os.kill(os.getpid(), left.pop()))
        in_child(bool)
        wait_for(lambda: children)
    """
    lab.run(FORKING + program)
