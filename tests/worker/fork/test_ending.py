"""What can go wrong as a process ends."""

import signal

import pytest

from tests.programs import capture, end_capture
from tests.worker.fork import THREADED


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_multiprocessing_child_that_runs_no_exit_handler_keeps_its_events(lab, method):
    out = lab.run(f"""
        import multiprocessing, os, forksafe_prof as fp, probes

        def work():
            for number in range(100):
                probes.mark(str(number))
            os._exit(0)

        if __name__ == "__main__":
            with fp.trace("t.json"):
                child = multiprocessing.get_context({method!r}).Process(target=work)
                child.start()
                child.join()
            tell(child.pid)
    """)
    assert [span["name"] for span in lab.trace("t.json").spans(pid=int(out))] == list(map(str, range(100)))


def test_sigterm_still_kills_a_process_that_is_stuck_in_c_and_its_events_survive(lab):
    """A Python handler that saved data would never run in this child."""
    lab.run("""
        import os, signal, forksafe_prof as fp, probes
        ready, written = os.pipe()

        def child():
            probes.mark("finished")
            with fp.span("cut off"):
                os.write(written, b".")
                sum(range(10**15))

        with fp.trace("t.json"):
            pid = probes.fork(child)
            os.read(ready, 1)
            os.kill(pid, signal.SIGTERM)
            probes.reap(pid, -signal.SIGTERM)
    """)
    finished, cut_off = lab.trace("t.json").spans()
    assert (finished["name"], cut_off["name"]) == ("finished", "cut off")
    assert "fsprof.unfinished" in cut_off["args"]


def test_sigterm_gives_a_recorded_program_its_usual_exit_status(lab):
    program = "import os, signal, probes; probes.mark('last'); os.kill(os.getpid(), signal.SIGTERM); hear()"
    assert len(lab.record(program, code=-signal.SIGTERM).spans(name="last")) == 1


@pytest.mark.parametrize("when", ["before ours", "after ours", "with nothing armed"])
def test_calling_us_from_an_exit_handler_neither_raises_nor_hangs(lab, when):
    """Some Python versions refuse to start a thread by then."""
    program = lab.start(f"""
        import atexit, sys, forksafe_prof as fp, probes

        def handler():
            fp.stop()
            fp.start()
            with fp.fork_guard():
                probes.mark("late")
            tell(fp.status()["state"])

        if {when!r} == "before ours":
            fp.start()
        atexit.register(handler)
        if {when!r} == "after ours":
            fp.start()
        sys.exit(7)
    """)
    done = program.finish(7)
    assert (done.stdout, done.stderr) == ("armed\n", "")


def test_a_daemonic_process_can_trace_itself_though_it_may_have_no_children(lab):
    lab.run("""
        import multiprocessing, resource, forksafe_prof as fp, probes

        def work():
            with fp.trace("t.json"):
                probes.mark("daemonic")
            assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt == 0

        child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        child.start()
        child.join()
        assert child.exitcode == 0
    """)
    assert len(lab.trace("t.json").spans(name="daemonic")) == 1


def test_workers_killed_while_writing_do_not_break_the_trace(lab):
    """Each counts its finished spans in shared memory, and does little else but write them."""
    out = lab.run("""
        import mmap, os, signal, forksafe_prof as fp, probes
        finished = memoryview(mmap.mmap(-1, 8)).cast("Q")

        def write():
            for number in range(2000):
                with fp.span("numbered", number=number, padding="x" * 200):
                    pass
                finished[0] = number + 1
            probes.Latch().wait()

        with fp.trace("t.json"):
            for enough in range(1, 400, 50):
                finished[0] = 0
                pid = probes.fork(write)
                while finished[0] < enough:
                    pass
                os.kill(pid, signal.SIGKILL)
                tell(probes.reap(pid, -signal.SIGKILL), finished[0])
    """)
    trace = lab.trace("t.json")
    for pid, finished in (map(int, line.split()) for line in out.splitlines()):
        numbers = [span["args"]["number"] for span in trace.spans(pid=pid)]
        assert numbers in (list(range(finished)), list(range(finished + 1)))
        assert trace.processes[pid]["dropped"] == 0


def test_a_shell_a_zombie_and_a_stopped_worker_do_not_fail_a_capture(lab):
    lab.start_daemon()
    program = lab.start("""
        import os, signal, subprocess, forksafe_prof.auto, probes

        def stop_once_connected():
            wait_for(probes.connected)
            os.kill(os.getpid(), signal.SIGSTOP)

        shell = subprocess.Popen(["sh", "-c", "read line"], stdin=subprocess.PIPE)
        zombie = probes.fork(wait_for, probes.connected)
        stopped = probes.fork(stop_once_connected)
        os.waitid(os.P_PID, zombie, os.WEXITED | os.WNOWAIT)
        os.waitid(os.P_PID, stopped, os.WSTOPPED)
        tell(stopped)
        wait_for(lambda: forksafe_prof.status()["collectors"])
        tell("recording")
        hear()
    """)
    stopped = int(program.hear())
    command = capture(lab, "--pid", program.pid)
    assert program.hear() == "recording"
    processes = end_capture(lab, command, code=3).processes
    assert processes[program.pid]["outcome"] == "traced"
    assert processes[stopped]["outcome"] == "unresponsive"
    assert "stopped" in processes[stopped]["reason"]
    assert not [process for process in processes.values() if process["outcome"] == "failed"]


def test_a_child_that_ends_with_its_last_thread_flushes_what_c_has_printed(lab):
    """A child that a thread forked. One of our threads is then the last, and calls exit()."""
    out = lab.run(
        """
        import ctypes, os, probes

        def fork():
            if pid := os.fork():
                return probes.reap(pid)
            probes.await_callbacks(probes.SAMPLER)
            ctypes.CDLL(None).puts(b"printed")

        probes.enter("recording")
        for _ in range(5):
            probes.on_another_thread(fork)
        """,
        env=THREADED | {"PYTHONUNBUFFERED": None},
    )
    assert out == "printed\n" * 5
