"""The faults of other profilers that this one exists to avoid. test_guard_deadlock.py has the first."""

import socket

import pytest

from tests.programs import capture, end_capture
from tests.support import wait_for
from tests.worker.fork import OVERRUNNING, THREADS


def test_threads_that_start_at_once_build_one_client(lab):
    """1. Sixteen threads call start(). 2. The first is held just before it builds the worker.
    3. It goes on only when each of the others has got as far as it can.
    """
    lab.start_daemon()
    lab.run("""
        import threading
        import forksafe_prof as fp, probes
        from forksafe_prof._worker import lifecycle

        halted, builders = set(), []

        class WatchedEvent:
            def __init__(self, event):
                self.notify, self.count, self.wait = event.notify, event.count, event.wait

        def build():
            builders.append(threading.get_ident())
            halted.add(threading.get_ident())
            wait_for(lambda: len(halted) == 16)

        lifecycle._lock._changed = WatchedEvent(lifecycle._lock._changed)
        probes.precede(lifecycle._lock._changed, "wait", lambda: halted.add(threading.get_ident()))
        probes.precede(lifecycle.Worker, "__init__", build)
        barrier, states = threading.Barrier(16), []

        def start():
            barrier.wait()
            fp.start()
            states.append(fp.status()["state"])

        threads = [threading.Thread(target=start) for _ in range(16)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(builders) == 1, builders
        assert states == ["armed"] * 16, states
        wait_for(probes.connected)
        assert probes.starts(probes.MONITOR) == 1
        wait_for(lambda: probes.runtime_threads() == [probes.MONITOR])
        assert len(probes.sockets()) == 1
        assert probes.problems() == {}
    """)


def test_short_programs_beside_a_daemon_neither_crash_nor_complain(lab):
    """They end from 0 to 3 ms after arming, so that exit meets each stage of the connection."""
    daemon = lab.start_daemon()
    code = "import sys, time, forksafe_prof.auto; time.sleep(float(sys.argv[1])); sys.exit(7)"
    for first in range(0, 100, 4):
        batch = [lab.spawn(lab.python, "-c", code, n * 30e-6) for n in range(first, first + 4)]
        for program in batch:
            done = program.finish(7)
            assert done.stdout + done.stderr == ""
    assert daemon.process.poll() is None


@pytest.mark.parametrize("first", ["daemon", "worker"])
def test_a_process_armed_late_by_another_thread_is_matched(lab, first):
    """The arming thread ends, and the main thread stays in one read: nobody helps with registration."""
    if first == "daemon":
        lab.start_daemon()
    program = lab.start("""
        import sys, threading

        def arm():
            import forksafe_prof.auto, probes
            probes.await_callbacks(probes.MONITOR)  # it has looked for a daemon by now
            tell("armed")

        threading.Thread(target=arm).start()
        hear()
        wait_for(sys.modules["probes"].connected)
        assert not [name for name in sys.modules if name.startswith(("cuda", "torch"))]
    """)
    assert program.hear() == "armed"
    if first == "worker":
        lab.start_daemon()
    command = capture(lab, "--pid", program.pid)
    wait_for(lambda: lab.ps()[program.pid]["state"] == "recording")
    assert end_capture(lab, command).processes[program.pid]["outcome"] == "traced"
    program.tell()
    assert program.finish().stderr == ""


def ends_quietly(program):
    done = program.finish(7)
    assert (done.stdout, done.stderr) == ("buffered\n", "")


def test_exit_is_clean_while_connecting(lab):
    """The daemon accepts the connection and never answers the greeting."""
    lab.home.mkdir(0o700)
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind(str(lab.home / "daemon.sock"))
        mute.listen()
        program = lab.start("""
            import sys, forksafe_prof.auto, probes
            hear()
            assert probes.sockets() and not probes.connected()
            print("buffered")
            sys.exit(7)
        """)
        with mute.accept()[0] as connection:
            assert connection.recv(1)
            program.tell()
            ends_quietly(program)


@pytest.mark.parametrize("state", ["armed", "recording"])
def test_exit_is_clean_while_connected(lab, state):
    lab.start_daemon()
    program = lab.start(f"""
        import sys, forksafe_prof as fp, probes
        probes.enter({state!r})
        wait_for(probes.connected)
        left_open = fp.span("open at exit").__enter__()
        print("buffered")
        sys.exit(7)
    """)
    ends_quietly(program)


@pytest.mark.parametrize("thread", THREADS)
@pytest.mark.parametrize("wakes", ["never", "in our exit handler", "in a later handler", "in teardown"])
def test_exit_is_clean_with_a_runtime_thread_at_work(lab, thread, wakes):
    program = lab.start(f"""
        import atexit, os, sys, time
        import probes

        class Waker:
            def __init__(self, release):
                self.release, self.sleep = release, time.sleep

            def wake(self):
                self.release()
                self.sleep(0.02)  # not for order: it offers the GIL to the thread

        class LateWaker(Waker):
            __del__ = Waker.wake

        wakes, release = {wakes!r}, lambda: trap.release()
        if wakes == "in our exit handler":
            probes.precede(probes.core, "stop_monitor", release)
        elif wakes == "in a later handler":
            atexit.register(Waker(release).wake)
        elif wakes == "in teardown":
            sys.last_value = LateWaker(release)
        probes.enter("recording" if {thread!r} == probes.SAMPLER else "armed")
        trap = probes.Trap({thread!r})
        trap.wait()
        print("buffered")
        sys.exit(7)
    """)
    ends_quietly(program)


@pytest.mark.parametrize("thread", ["fsprof-config", "fsprof-monitor"])
def test_a_child_forked_past_a_stuck_thread_registers_and_gets_through_sys_exit(lab, thread):
    """1. The config thread is held with the worker's lock and the guard, or the monitor with its own lock.
    2. The fork gives up on it. 3. The child inherits them as held, by a thread that it does not have.
    """
    lab.start_daemon()
    program = lab.start(
        """
        import os, sys
        import forksafe_prof.auto, probes
        wait_for(probes.connected)
        trap = probes.Trap(sys.argv[1])
        trap.wait()
        pid = os.fork()
        if not pid:
            wait_for(probes.connected)
            assert probes.problems() == {}
            tell(os.getpid())
            hear()
            sys.exit(7)
        assert probes.problems() == {"fork-overrun": 1}
        trap.release()
        probes.reap(pid, 7)
    """,
        thread,
        env=OVERRUNNING,
    )
    child = int(program.hear())
    worker = lab.ps()[child]
    assert (worker["ppid"], worker["state"]) == (program.pid, "armed")
    program.tell()
    assert program.finish().stderr == ""
