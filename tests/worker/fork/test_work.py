"""The Python work that the monitor asks for: which thread does it, and what a fork does to it."""

import signal

import pytest

from tests.programs import capture, end_capture
from tests.support import wait_for
from tests.worker.fork import OVERRUNNING, THREADED


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_pending_call_that_a_child_inherits_does_not_do_its_parents_work(lab, fork):
    """Nor is it lost, so that either process would wait for it ever after."""
    out = lab.run(f"""
        import ctypes, operator, os, forksafe_prof as fp, probes
        from forksafe_prof._worker.worker import Worker
        work = Worker.work

        def checked_work(worker):
            if worker.identity.pid != os.getpid():
                os.write(2, b"it did its parent's work")
            return work(worker)

        def child():
            sum(n for n in range(1000))  # Python runs what is queued
            probes.mark("child")
            probes.in_work(bool)

        Worker.work = checked_work
        with fp.trace("t.json"):
            *_, pid = map(operator.call, [*probes.queue_work(), {fork}])
            tell(probes.reap(pid or probes.finish_child(child)))
            probes.in_work(bool)
    """)
    assert [span["pid"] for span in lab.trace("t.json").spans()] == [int(out)]


def test_a_fork_waits_for_our_work_on_the_main_thread(lab):
    lab.run(
        """
        import threading, probes
        halting, finished = probes.Latch(), []

        def check():
            assert finished

        def work():
            forker.start()
            halting.wait()
            wait_for(lambda: probes.MONITOR not in probes.runtime_threads())
            finished.append(1)

        probes.enter("recording")
        probes.precede(probes.core, "halt_threads", halting.open)
        forker = threading.Thread(target=lambda: probes.reap(probes.fork(check)))
        probes.in_work(work)
        forker.join()
        assert probes.problems() == {}
        """,
        env=THREADED,
    )


def test_a_child_forked_past_a_main_thread_that_is_stuck_in_our_work_lacks_nothing(lab):
    """It was in a pending call, with the worker's lock, and was holding off signals and collections."""
    out = lab.run(
        """
        import gc, os, signal, weakref, forksafe_prof as fp, probes

        def child():
            handled, cycle = [], lambda: None
            signal.signal(signal.SIGUSR1, lambda *args: handled.append(1))
            signal.raise_signal(signal.SIGUSR1)
            assert handled
            cycle.itself, reference = cycle, weakref.ref(cycle)
            del cycle
            # A free-threaded Python collects only once the new objects are a quarter of the old.
            wait_for(lambda: [[] for _ in range(200_000)] and not reference())
            probes.be_patient()
            probes.await_callbacks(probes.CONFIG)
            probes.precede(probes.core, "halt_threads", lambda: os.kill(os.getpid(), signal.SIGUSR1))
            probes.reap(probes.fork())
            wait_for(lambda: len(handled) == 2)
            probes.await_callbacks(probes.SAMPLER)
            probes.mark("child")
            assert probes.problems() == {}, probes.problems()

        with fp.trace("t.json"):
            probes.in_work(lambda: probes.on_another_thread(lambda: tell(probes.reap(probes.fork(child)))))
            assert probes.problems() == {"fork-overrun": 1}
        """,
        env=OVERRUNNING,
    )
    assert [span["pid"] for span in lab.trace("t.json").spans()] == [int(out)]


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_child_forked_inside_our_work_can_return_from_it(lab, fork):
    """It finishes work that began as its parent's. An audit hook or a patched function could fork there."""
    out = lab.run(f"""
        import ctypes, os, forksafe_prof as fp, probes

        def child():
            probes.mark("child")
            probes.in_work(bool)
            probes.await_callbacks(probes.SAMPLER)
            assert probes.problems() == {{}}, probes.problems()

        with fp.trace("t.json"):
            tell(os.getpid(), probes.reap(probes.in_work({fork}) or probes.finish_child(child)))
            probes.in_work(bool)
            probes.await_callbacks(probes.SAMPLER)
            probes.mark("parent")
    """)
    parent, child = map(int, out.split())
    spans = lab.trace("t.json").spans()
    assert [(span["name"], span["pid"]) for span in spans] == [("child", child), ("parent", parent)]


def test_our_work_does_not_hold_up_the_main_thread_for_a_monitor_that_is_stuck(lab):
    """1. A call is queued. 2. The monitor gets stuck with its lock. 3. The main thread takes the call."""
    lab.run("""
        import ctypes, operator, forksafe_prof.auto, probes
        from functools import partial
        libc, MONITOR = ctypes.PyDLL(None), 1
        await_catch = partial(any, iter(partial(libc.trap_has_caught, MONITOR), None))
        get_stuck = [partial(libc.trap_set, MONITOR), await_catch, partial(libc.usleep, 100_000)]
        list(map(operator.call, [*probes.queue_work(), *get_stuck]))
        sum(n for n in range(1000))  # Python runs what is queued
        libc.trap_release(MONITOR)
        probes.in_work(bool)
        assert probes.problems() == {}, probes.problems()
    """)


@pytest.mark.parametrize("child_is", ["running", "blocked in a span"])
def test_a_child_forked_by_another_thread_follows_a_later_capture(lab, child_is):
    """It gets no pending calls, so the config thread has to do the work even while the child runs."""
    lab.start_daemon()
    program = lab.start(
        f"""
        import os, forksafe_prof.auto, forksafe_prof as fp, probes

        def child():
            wait_for(probes.connected)
            with fp.span("open"):
                tell(os.getpid())
                if {child_is!r} != "running":
                    hear()
                while not fp.status()["collectors"].get("gc"):
                    pass
            probes.mark("child")
            tell("recording")
            hear()

        probes.on_another_thread(lambda: probes.reap(probes.fork(child)))
        """,
        env=THREADED,
    )
    child = int(program.hear())
    command = capture(lab, "--pid", child)
    if child_is != "running":
        wait_for(lambda: lab.ps()[child]["state"] == "recording")
        program.tell()
    assert program.hear() == "recording"
    assert [span["name"] for span in end_capture(lab, command).spans(pid=child)] == ["open", "child"]
    assert program.finish().stderr == ""


@pytest.mark.parametrize("python", ["sample", "calls"])
def test_a_running_program_with_one_thread_never_gets_a_config_thread(lab, python):
    """Through the start and end of a capture, with a span open, which makes the work urgent."""
    lab.start_daemon()
    program = lab.start("""
        import ctypes, signal, forksafe_prof.auto, forksafe_prof as fp, probes
        from forksafe_prof._worker import lifecycle
        libc, worker = ctypes.PyDLL(None), lifecycle.current_worker()

        def tell_and_run_until(line, condition):
            libc.write(1, line, len(line))  # os.write would let go of the GIL, and so count as blocked
            while not condition():
                libc.usleep(30_000)  # like a long operation, or the loss of its core

        wait_for(probes.connected)
        signal.signal(signal.SIGUSR1, lambda *args: ended.append(1))
        ended = []
        with fp.span("open"):
            tell_and_run_until(b"running\\n", lambda: worker.recording)
            tell_and_run_until(b"recording\\n", lambda: ended and not worker.recording)
        tell(probes.starts(probes.CONFIG))
    """)
    assert program.hear() == "running"
    command = capture(lab, "--pid", program.pid, "--python", python)
    assert program.hear() == "recording"
    end_capture(lab, command)
    program.process.send_signal(signal.SIGUSR1)
    assert program.hear() == "0"


@pytest.mark.parametrize("python", ["sample", "calls"])
def test_a_program_with_one_thread_never_gets_a_config_thread_under_fsprof_run(lab, python):
    """Whether it runs or is blocked, and in its children too."""
    program = """
        import ctypes, sys, forksafe_prof as fp, probes

        def live():
            with fp.span("open"):
                sum(range(1_000_000))
                ctypes.CDLL(None).trap_await_round(1)  # blocked for a whole tick of the monitor
                probes.await_callbacks(probes.MONITOR)
            assert probes.starts(probes.CONFIG) == 0

        live()
        probes.reap(probes.fork(live))
        live()
    """
    assert len(lab.record(program, "--python", python).spans(name="open")) == 3


@pytest.mark.parametrize("kind", ["TimeoutError", "KeyboardInterrupt"])
@pytest.mark.parametrize("when", ["before", "during"])
def test_an_exception_sent_to_the_main_thread_is_not_lost_in_our_work(lab, kind, when):
    """Timeout libraries send them from a thread. Python runs pending calls first."""
    out = lab.run(f"""
        import ctypes, functools, operator, threading, forksafe_prof.auto, probes
        main = ctypes.c_ulong(threading.get_ident())
        send = functools.partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, main, ctypes.py_object({kind}))
        try:
            if {when!r} == "before":
                list(map(operator.call, [*probes.queue_work(), send]))
            else:
                probes.in_work(lambda: (send(), sum(n for n in range(1000))))
            sum(n for n in range(1000))
        except {kind}:
            tell("raised")
        probes.in_work(bool)
        assert probes.problems() == {{}}, probes.problems()
    """)
    assert out == "raised\n"


def test_an_exception_sent_during_a_fork_is_raised_after_it_and_in_the_parent_alone(lab):
    """In logging's hook it would be lost, and leave logging's lock held."""
    out = lab.run("""
        import ctypes, os, threading, forksafe_prof.auto, logging, probes
        main, parent = ctypes.c_ulong(threading.get_ident()), os.getpid()

        def send(*args):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(TimeoutError))
            sum(n for n in range(1000))

        probes.protocol.listener.after_fork_in_parent = probes.protocol.listener.before_fork = send
        try:
            os.fork()
            sum(n for n in range(1000))
        except TimeoutError:
            tell("raised", os.getpid() == parent)
        if os.getpid() != parent:
            os._exit(0)
        os.wait()
        probes.on_another_thread(lambda: logging.getLogger("it takes the lock"))
    """)
    assert out == "raised True\n"


def test_a_fault_in_our_work_is_not_taken_for_an_exception_that_was_sent(lab):
    lab.run("""
        import forksafe_prof.auto, probes
        def fail():
            raise TimeoutError
        probes.in_work(fail)
        sum(n for n in range(1000))
        assert list(probes.problems()) == ["internal"]
    """)
