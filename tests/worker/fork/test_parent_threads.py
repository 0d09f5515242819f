"""Our threads in a parent that forks: never starved, never counted, and never waited for twice."""

import sys

import pytest

from forksafe_prof._base.units import MS_NS
from tests.worker.fork import OVERRUNNING, THREADED, THREADS


@pytest.mark.parametrize("forkers", [1, 4])
def test_constant_forking_starves_neither_the_monitor_nor_the_sampler(lab, forkers):
    """It has to connect, join a capture, take samples and have our work done, all between forks."""
    lab.start_daemon()
    program = lab.start(
        f"""
        import os, select, threading, forksafe_prof as fp, probes
        done = []

        def storm():
            for _ in range(20_000):
                if done:
                    return
                probes.reap(probes.fork())
            raise AssertionError("the runtime was starved")

        def report():
            fp.start()
            wait_for(probes.connected)
            tell("connected")
            probes.await_callbacks(probes.SAMPLER, 10)
            wait_for(lambda: fp.status()["collectors"].get("gc"))
            tell("sampled")
            select.select([0], [], [])
            done.append(1)

        for target in [storm] * ({forkers} - 1) + [report]:
            threading.Thread(target=target).start()
        fp.set_role("forker")
        storm()
        """,
        env=OVERRUNNING,
    )
    assert program.hear() == "connected"
    capture = lab.start_fsprof("trace", "--role", "forker", "-d", "10m", "-o", "t.json")
    assert program.hear() == "sampled"
    capture.process.terminate()
    capture.finish(None)
    program.tell()
    assert program.finish().stderr == ""
    trace = lab.trace("t.json")
    assert trace.processes[program.pid]["outcome"] == "traced"
    assert any("storm" in sample["name"] for sample in trace.samples(pid=program.pid))


def test_forks_that_always_overlap_do_not_starve_the_sampler(lab):
    """Each fork ends only when the next has begun, or when the next is standing back for the threads."""
    lab.run(
        """
        import contextlib, threading, probes
        forkers, halting, done = [], set(), []
        halt, reopen = probes.core.halt_threads, probes.core.reopen_threads

        def noting_halt(deadline_ns):
            halting.add(me := threading.get_native_id())
            in_time = halt(deadline_ns)
            forkers.append(me)
            halting.remove(me)
            overlapped.extend(forkers[1:])
            return in_time

        def is_standing_back(thread):
            # Our threads have gone, so it has nothing else to wait for.
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as file:
                return b") S" in file.read()

        def may_end(me):
            return forkers[0] == me and (forkers[1:] or any(map(is_standing_back, halting.copy())))

        def late_reopen():
            me = threading.get_native_id()
            wait_for(lambda: done or may_end(me))
            forkers.remove(me)
            reopen()

        def storm():
            for _ in range(5000):
                if done:
                    return
                probes.reap(probes.fork())
            raise AssertionError("the sampler was starved")

        overlapped = []
        probes.enter("recording")
        probes.core.halt_threads, probes.core.reopen_threads = noting_halt, late_reopen
        for _ in range(2):
            threading.Thread(target=storm).start()
        wait_for(lambda: overlapped)
        probes.await_callbacks(probes.SAMPLER, 3)
        done.append(1)
        """,
        env=THREADED,
    )


def test_hooks_do_not_pile_up_over_starts_and_stops(lab):
    lab.run("""
        import atexit, os, forksafe_prof as fp, probes
        calls = []
        probes.precede(os, "register_at_fork", lambda: calls.append("register_at_fork"))
        probes.precede(atexit, "register", lambda: calls.append("atexit"))
        probes.precede(probes.core, "halt_threads", lambda: calls.append("before"))
        for _ in range(20):
            fp.start()
            fp.start()
            with fp.fork_guard():
                fp.stop()
        probes.reap(probes.fork())
        assert calls == ["register_at_fork", "atexit", "before"], calls
        assert probes.thread_count() == 1
    """)


@pytest.mark.parametrize("state", ["armed", "recording"])
def test_a_single_threaded_program_gets_no_fork_warning(lab, state):
    """The counts are taken by hooks on either side of ours, so they also hold where Python never warns."""
    lab.start_daemon()
    lab.run(f"""
        import multiprocessing, os, warnings, probes
        counts = set()

        def count():
            counts.add(probes.thread_count())

        def forkpty():
            pid, terminal = os.forkpty()
            if not pid:
                os._exit(0)
            probes.reap(pid)
            os.close(terminal)

        def process():
            child = multiprocessing.get_context("fork").Process()
            child.start()
            child.join()

        def forks(rounds):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for _ in range(rounds):
                    for way in (lambda: probes.reap(probes.fork()), forkpty, process):
                        way()
                        assert probes.thread_count() > 1  # or there is nothing to warn about
            assert not caught, caught[0]
            assert counts == {{1}}, counts

        os.register_at_fork(before=count)
        probes.enter({state!r})
        os.register_at_fork(after_in_parent=count)
        wait_for(probes.connected)
        forks(30)
        probes.reap(probes.fork(forks, 3))
    """)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python warns from 3.12")
def test_a_program_with_threads_of_its_own_keeps_its_fork_warning(lab):
    program = lab.start("""
        import threading, warnings, forksafe_prof.auto, probes
        warnings.simplefilter("always")
        threading.Thread(target=probes.Latch().wait, daemon=True).start()
        probes.reap(probes.fork())
    """)
    assert program.finish().stderr.count("multi-threaded, use of fork()") == 1


def test_a_thread_that_ends_in_a_fork_hook_is_finalized_once(lab):
    """Our hook has read its name by then. Were it kept alive for that, the child would finalize it too."""
    output = lab.run(
        """
        import os, threading
        os.register_at_fork(before=lambda: (latch.open(), workers.pop().join()))  # it runs after ours
        import forksafe_prof.auto, probes

        class Worker(threading.Thread):
            def __del__(self):
                tell("finalized")

        latch = probes.Latch()
        workers = [Worker(target=latch.wait)]
        workers[0].start()
        probes.reap(probes.fork())
        """,
        env=THREADED,
    )
    assert output == "finalized\n"


@pytest.mark.parametrize("thread", THREADS)
def test_only_the_first_fork_waits_for_a_stuck_thread(lab, thread):
    """Deadlines are recorded, not timed: a stall of the machine can only make what is left of one shorter."""
    program = lab.start(
        f"""
        import atexit, os, sys, forksafe_prof as fp, probes
        from forksafe_prof._native import core
        parent, halts, guard_deadlines, exit_waits = os.getpid(), [], [], []
        halt, acquire = core.halt_threads, probes.protocol.guard.acquire_exclusive

        def noting_halt(deadline_ns):
            left_ns = deadline_ns - core.now_ns()
            in_time = halt(deadline_ns)
            halts.append(dict(deadline_ns=deadline_ns, left_ns=left_ns, waited=core.now_ns() >= deadline_ns))
            return in_time

        def note_wait(name):
            wait = getattr(core, name)
            setattr(core, name, lambda ns: exit_waits.append((ns, ns - core.now_ns())) or wait(ns))

        def child():
            assert fp.status()["state"] == "recording"
            probes.await_callbacks(probes.SAMPLER)
            fp.stop()
            assert probes.thread_count() == 1

        @atexit.register  # before ours, so it runs after it
        def report():
            if os.getpid() == parent:
                assert len({{deadline_ns for deadline_ns, _ in exit_waits}}) == 1
                tell(halts[0]["left_ns"], exit_waits[0][1])

        probes.enter("recording")
        probes.Trap({thread!r}).wait()
        core.halt_threads, guard = noting_halt, probes.protocol.guard
        guard.acquire_exclusive = lambda *args: guard_deadlines.append(args[0]) or acquire(*args)
        probes.reap(probes.fork(child))
        assert halts[0]["waited"] and probes.problems() == {{"fork-overrun": 1}}
        assert guard_deadlines == [halts[0]["deadline_ns"]]  # one deadline for the whole fork

        # A stuck config thread holds the guard too. With no end to it, a wait for that would be a hang.
        guard.acquire_exclusive = lambda deadline_ns, *args: acquire(2**62, *args)
        # A stall can make a fork look as if it had waited, but never the reverse.
        while sum(not each["waited"] for each in halts) < 10:
            assert len(halts) < 100
            probes.reap(probes.fork())
        note_wait("stop_monitor"), note_wait("join_threads")
        assert probes.runtime_threads().count({thread!r}) == 1
        sys.exit(7)
        """,
        env=OVERRUNNING,
    )
    first_fork_ns, exit_ns = map(int, program.hear().split())
    assert first_fork_ns <= 100 * MS_NS
    assert exit_ns <= 500 * MS_NS  # half of the second that an exit may take
    assert program.finish(7).stderr == ""


@pytest.mark.parametrize("thread", THREADS)
def test_a_thread_that_a_fork_gave_up_on_goes_back_to_work(lab, thread):
    lab.run(
        f"""
        import probes
        probes.enter("recording")
        trap = probes.Trap({thread!r})
        trap.wait()
        probes.reap(probes.fork())
        trap.release()
        for thread in probes.THREADS:
            probes.await_callbacks(thread, 2)
        wait_for(lambda: probes.runtime_threads() == [probes.MONITOR, probes.SAMPLER])
        """,
        env=OVERRUNNING,
    )
