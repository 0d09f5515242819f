"""What can go wrong in a forked child."""

import os
import signal

import pytest

from tests.worker.fork import OVERRUNNING, THREADED


@pytest.mark.parametrize("holder", ["fork_guard", "a call of ours", "another fork"])
def test_a_child_does_not_wait_for_a_thread_that_did_not_come_along(lab, holder):
    out = lab.run(
        f"""
        import threading, forksafe_prof as fp, probes
        from forksafe_prof._worker.worker import Worker
        holding, forked = probes.Latch(), probes.Latch()

        def hold():
            if threading.get_ident() == thread.ident and not held:
                held.append(1)
                holding.open()
                forked.wait()

        def other_thread():
            if {holder!r} == "fork_guard":
                with fp.fork_guard():
                    hold()
            elif {holder!r} == "a call of ours":
                probes.precede(Worker, "reconsider", hold)
                fp.set_role("holder")
            else:
                probes.precede(probes.protocol.guard, "release_exclusive", hold)
                probes.reap(probes.fork())

        def child():
            probes.be_patient()
            probes.await_callbacks(probes.SAMPLER)
            with fp.fork_guard():
                fp.set_role("child")
            assert not probes.protocol.guard._writers
            probes.reap(probes.fork(probes.mark, "grandchild"))
            assert fp.status()["role"] == "child"
            fp.stop()
            assert probes.problems() == {{}}, probes.problems()

        held, thread = [], threading.Thread(target=other_thread)
        with fp.trace("t.json"):
            thread.start()
            holding.wait()
            pid = probes.fork(child)
            forked.open()
            thread.join()
            tell(probes.reap(pid))
        """,
        env=OVERRUNNING,
    )
    trace = lab.trace("t.json")
    (span,) = trace.spans(name="grandchild")
    assert trace.processes[span["pid"]]["ppid"] == int(out)


def test_a_child_imports_nothing_to_register_and_record(lab):
    """Another thread may have been importing that very module at the fork."""
    lab.start_daemon()
    lab.run("""
        import builtins, os, sys, probes

        def forbid_imports():
            probes.precede(builtins, "__import__", lambda: os.write(2, b"%r" % sys._getframe(2)))

        def child():
            probes.mark("child")
            probes.await_callbacks(probes.SAMPLER)
            wait_for(probes.connected)

        os.register_at_fork(after_in_child=forbid_imports)
        probes.enter("recording")
        probes.reap(probes.fork(child))
    """)


def test_a_burst_of_children_does_not_wait_for_runtime_threads(lab):
    """Their threads never get through a round of work. All twenty still run, and are recorded."""
    out = lab.run("""
        import os, forksafe_prof as fp, probes

        def hold_threads():
            list(map(probes.Trap, probes.THREADS))

        def check_no_thread_began():
            assert probes.thread_count() == 1

        os.register_at_fork(after_in_child=hold_threads)
        with fp.trace("t.json"):
            os.register_at_fork(after_in_child=check_no_thread_began)
            tell(*map(probes.reap, [probes.fork(probes.mark, "first line") for _ in range(20)]))
    """)
    spans = lab.trace("t.json").spans(name="first line")
    assert sorted(span["pid"] for span in spans) == sorted(map(int, out.split()))


def test_events_appear_once_and_under_their_own_ids(lab):
    """The child leaves a span that its parent opened, and forks again at once."""
    out = lab.run("""
        import os, forksafe_prof as fp, probes
        with fp.trace("t.json"):
            probes.mark("before")
            with fp.span("open at the fork"):
                child = os.fork()
                grandchild = child or os.fork()
            name = "parent" if child else "child" if grandchild else "grandchild"
            probes.mark(name)
            tell(name, os.getpid())
            if grandchild:
                probes.reap(grandchild)
            if not child:
                os._exit(0)
    """)
    pids = {name: int(pid) for name, pid in map(str.split, out.splitlines())}
    expected = pids | {"before": pids["parent"], "open at the fork": pids["parent"]}
    trace = lab.trace("t.json")
    found = sorted((span["name"], span["pid"], span["tid"]) for span in trace.spans())
    assert found == sorted((name, pid, pid) for name, pid in expected.items())
    assert trace.processes[pids["grandchild"]]["ppid"] == pids["child"]


@pytest.mark.parametrize("next_comes", ["a tick", "a message", "a fork", "stop"])
def test_descriptors_that_a_daemoniser_reused_are_left_alone(lab, next_comes):
    """1. The monitor is held. 2. The program closes every descriptor, and puts its own socket on each
    of our numbers. 3. Nothing may be written to that socket or read from it, and no number closed.
    """
    lab.start_daemon()
    lab.run(f"""
        import os, select, socket, forksafe_prof.auto, forksafe_prof as fp, probes
        wait_for(probes.connected)
        if {next_comes!r} == "a message":
            probes.core.halt_threads(2**62)
            fp.set_role("news for the daemon")
        else:
            trap = probes.Trap(probes.MONITOR)
            trap.wait()
        numbers = [fd for fd in probes.descriptors() if fd > 2]
        assert len(numbers) == 3  # the socket, and the pipe that wakes the thread
        os.closerange(3, 1024)
        near, far = socket.socketpair()
        for fd in numbers:
            os.dup2(near.fileno(), fd)
        far.send(b"for the program")
        programs = probes.sockets()

        def check():
            assert programs.items() <= probes.sockets().items()
            assert not select.select([far], [], [], 0)[0]
            assert near.recv(100, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b"for the program"

        def check_once_reconnected():
            wait_for(lambda: probes.connected() and len(probes.sockets()) > len(programs))
            check()

        if {next_comes!r} == "a tick":
            trap.release()
            check_once_reconnected()
        elif {next_comes!r} == "a message":
            probes.core.reopen_threads()
            probes.core.resume_threads()
            check_once_reconnected()
        elif {next_comes!r} == "a fork":
            probes.precede(probes.core, "halt_threads", trap.release)
            probes.reap(probes.fork(check_once_reconnected))
        else:
            trap.release()
        fp.stop()
        check()
    """)


def test_a_child_does_not_keep_its_parents_connection(lab):
    """Its exit must not end that connection, nor its life hide the parent's death."""
    lab.start_daemon()
    program = lab.start("""
        import os, sys, forksafe_prof.auto, probes
        wait_for(probes.connected)
        (connection,) = probes.sockets().values()
        if (pid := os.fork()) == 0:
            assert connection not in probes.sockets().values()
            sys.exit()
        probes.reap(pid)
        probes.await_callbacks(probes.MONITOR)
        assert list(probes.sockets().values()) == [connection]
        if os.fork() == 0:
            wait_for(probes.connected)
            tell(os.getpid())
        probes.Latch().wait()
    """)
    child = int(program.hear())
    os.kill(program.pid, signal.SIGKILL)
    program.process.wait()
    assert list(lab.ps()) == [child]
    assert program.stderr == ""


def test_a_subprocess_with_preexec_fn_leaves_no_phantom_worker(lab):
    lab.start_daemon()
    out = lab.run("""
        import gc, os, subprocess, forksafe_prof as fp, probes

        def before_exec():
            gc.collect()
            assert probes.thread_count() == 1 and not probes.sockets()

        with fp.trace("t.json"):
            wait_for(probes.connected)
            for _ in range(10):
                subprocess.run(["true"], preexec_fn=before_exec, check=True)
            probes.await_callbacks(probes.SAMPLER)
        tell(os.getpid())
    """)
    assert list(lab.trace("t.json").processes) == [int(out)]


@pytest.mark.parametrize("state", ["armed", "recording"])
@pytest.mark.parametrize("last", ["the forker", "a thread that it started"])
def test_a_child_forked_by_another_thread_ends_with_its_last_thread(lab, state, last):
    out = lab.run(
        f"""
        import os, threading, probes
        probes.enter({state!r})

        def outlive_the_forker():
            wait_for(lambda: b") Z" in open("/proc/self/stat", "rb", buffering=0).read())
            probes.await_callbacks(probes.MONITOR)
            probes.await_callbacks(probes.CONFIG)
            tell("child")

        def fork():
            if pid := os.fork():
                probes.reap(pid)
                tell("reaped")
            elif {last!r} == "the forker":
                wait_for(probes.runtime_threads)
                tell("child")
            else:
                threading.Thread(target=outlive_the_forker).start()

        thread = threading.Thread(target=fork)
        thread.start()
        thread.join()
        """,
        env=THREADED,
    )
    assert out == "child\nreaped\n"


@pytest.mark.parametrize("state", ["armed", "recording"])
def test_unshare_finds_one_thread_after_stop(lab, state):
    """CLONE_THREAD meets the same check in the kernel as CLONE_NEWUSER, but changes nothing."""
    lab.run(f"""
        import ctypes, errno, forksafe_prof as fp, probes
        libc, CLONE_THREAD = ctypes.CDLL(None, use_errno=True), 0x10000
        before = probes.descriptors()
        probes.enter({state!r})
        for _ in range(50):
            fp.start()
            assert fp.status()["state"] == {state!r} and probes.thread_count() > 1
            fp.stop()
            assert probes.thread_count() == 1
            assert libc.unshare(CLONE_THREAD) == 0 or ctypes.get_errno() != errno.EINVAL
        assert probes.descriptors() == before
    """)


def test_a_reset_that_fails_does_not_leave_the_child_with_its_parents_worker(lab):
    program = """
        import os, forksafe_prof as fp
        from forksafe_prof._worker import lifecycle
        lifecycle._RESETS_IN_CHILD = (lambda: 1 / 0, *lifecycle._RESETS_IN_CHILD)
        fp.start()
        if not os.fork():
            tell(fp.status()["role"], *(problem["name"] for problem in fp.status()["problems"]))
            os._exit(0)
        os.wait()
    """
    assert lab.run(program) == "forked child internal\n"
