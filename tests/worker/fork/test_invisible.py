"""The program cannot tell that we are there."""

import importlib.util
import signal
import sysconfig
from pathlib import Path

import pytest

from tests.support import wait_for


def test_a_signal_that_the_program_blocks_is_not_taken_by_a_runtime_thread(lab):
    """It blocks the signal after our threads began. If one let it in, it would kill the program."""
    lab.run("""
        import os, signal, probes

        def check():
            probes.await_callbacks(probes.SAMPLER)
            numbers = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGRTMIN}
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            for number in numbers:
                os.kill(os.getpid(), number)
            probes.await_callbacks(probes.SAMPLER)
            probes.await_callbacks(probes.CONFIG)
            assert signal.sigpending() == numbers
            assert {signal.sigwait(numbers) for _ in numbers} == numbers
            signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

        probes.enter("recording")
        check()
        probes.reap(probes.fork(check))
        check()
    """)


def test_a_blocked_signal_stays_blocked_through_arming_forking_and_stopping(lab):
    lab.run("""
        import os, signal, forksafe_prof as fp, probes
        signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGTERM})
        os.kill(os.getpid(), signal.SIGTERM)

        def check():
            assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == {signal.SIGTERM}

        for action in (lambda: probes.enter("recording"), lambda: probes.reap(probes.fork(check)), fp.stop):
            action()
            check()
            assert signal.sigpending() == {signal.SIGTERM}
    """)


def test_ctrl_c_interrupts_a_blocked_call_while_recording(lab):
    program = lab.start("""
        import os, signal, probes
        signal.signal(signal.SIGINT, signal.default_int_handler)
        probes.enter("recording")
        probes.reap(probes.fork())
        try:
            tell("waiting")
            os.read(0, 1)
        except KeyboardInterrupt:
            tell("interrupted")
    """)
    assert program.hear() == "waiting"
    wait_for(lambda: Path(f"/proc/{program.pid}/syscall").read_text().split()[1:2] == ["0x0"])
    program.process.send_signal(signal.SIGINT)
    assert program.hear() == "interrupted"


@pytest.mark.parametrize("state", ["armed", "recording"])
def test_the_programs_global_state_is_as_it_was(lab, state):
    """In the parent, in a child, after stop(), and while a runtime thread is inside the interpreter."""
    lab.start_daemon()
    lab.run(f"""
        import _thread, builtins, gc, logging, multiprocessing.process, os, random, signal, socket
        import subprocess, sys, threading, time, warnings

        HAS_FINDER = {any(map(importlib.util.find_spec, ("torch", "gevent")))}

        def snapshot():
            with open("/proc/self/status") as file:
                signals = [line for line in file if line.startswith(("SigBlk", "SigIgn"))]
            patchable = [_thread, builtins, os, signal, socket, subprocess, subprocess.Popen, threading, time,
                         threading.Thread, multiprocessing.process.BaseProcess]
            return {{
                "threads": (threading.enumerate(), _thread._count()),
                "signals": (signals, [signal.getsignal(number) for number in signal.valid_signals()]),
                "wakeup fd": signal.set_wakeup_fd(-1),
                "start method": multiprocessing.get_start_method(allow_none=True),
                "functions": [{{k: v for k, v in vars(each).items() if callable(v)}} for each in patchable],
                "lists": [list(x) for x in (sys.argv, sys.path, warnings.filters)],
                # Where torch or gevent is installed, one of ours waits for its import.
                "finders": [f for f in sys.meta_path if not (HAS_FINDER and "Watcher" in repr(f))],
                "hooks": (sys.excepthook, sys.unraisablehook, sys.gettrace(), sys.getprofile()),
                "tuning": (sys.getswitchinterval(), sys.getrecursionlimit()),
                "collector": (gc.isenabled(), gc.get_threshold()),
                "logging": (logging.root.handlers[:], logging.root.manager.loggerDict.copy()),
                "next descriptor": (fd := os.dup(0), os.close(fd)),
            }}

        def check():
            changed = [name for name, value in snapshot().items() if value != before[name]]
            assert not changed, changed

        def check_with_threads_held():
            wait_for(probes.connected)
            # All are held: one that ran could have the next descriptor open for a moment.
            traps = []
            for thread in [probes.CONFIG, probes.MONITOR] + [probes.SAMPLER] * ({state!r} == "recording"):
                traps.append(probes.Trap(thread))
                traps[-1].wait()
            check()
            for trap in traps:
                trap.release()

        before, random_state = snapshot(), random.getstate()
        import forksafe_prof as fp, probes
        probes.enter({state!r})
        check_with_threads_held()
        probes.reap(probes.fork(check_with_threads_held))
        fp.stop()
        check()
        assert random.getstate() == random_state
    """)


FINALIZED = """
        import gc, operator, probes
        places = []

        class Cycle:
            def __del__(self):
                is_ours = probes.on_runtime_thread() or probes.in_our_work() or in_hook
                places.append("ours" if is_ours else "host")

        def make_garbage():
            cycle = Cycle()
            cycle.itself = cycle

        def allocate():
            return [[] for _ in range(20_000)]

        in_hook = False
        probes.enter("recording")
        gc.set_threshold(100)
"""


@pytest.mark.parametrize("thread", [None, "fsprof-config"], ids=["the main thread", "the config thread"])
def test_our_allocations_do_not_run_the_programs_finalizers_in_our_work(lab, thread):
    lab.run(f"""{FINALIZED}
        probes.in_work(lambda: (make_garbage(), len(allocate())), {thread!r})
        wait_for(lambda: allocate() and places)  # and collections still come by themselves
        assert places == ["host"], places
    """)


def test_our_allocations_do_not_run_the_programs_finalizers_in_a_fork_hook(lab):
    lab.run(f"""{FINALIZED}
        def allocate_in_hook():
            global in_hook
            in_hook = True
            make_garbage()
            allocate()
            in_hook = False

        probes.precede(probes.core, "halt_threads", allocate_in_hook)
        probes.reap(probes.fork())
        wait_for(lambda: allocate() and places)
        assert places == ["host"], places
    """)


def test_a_collection_that_the_program_made_due_does_not_run_in_our_work_on_the_main_thread(lab):
    """From 3.12 an allocation only asks for a collection, and Python runs pending calls before it."""
    lab.run(f"""{FINALIZED}
        from functools import partial
        from itertools import repeat
        calls = [*probes.queue_work(), partial(list, map(list, repeat((), 20_000)))]
        gc.set_threshold(100, 0)  # the middle generation is due too
        gc.collect(0)
        make_garbage()
        list(map(operator.call, calls))
        wait_for(lambda: allocate() and places)
        assert places == ["host"], places
    """)


def test_a_collection_that_the_program_made_due_does_not_run_on_a_runtime_thread(lab):
    """From 3.12 an allocation only asks for a collection. Here C code allocates and then gives up the GIL."""
    lab.run(f"""{FINALIZED}
        from functools import partial
        from itertools import repeat
        from queue import SimpleQueue
        from threading import Thread
        from forksafe_prof._worker.worker import Worker
        actions = [partial(list, map(list, repeat((), 20_000))) for _ in range(10)]
        gc.set_threshold(100, 0)  # the middle generation is due too
        Thread(target=probes.Latch().wait, daemon=True).start()  # or there would be no config thread
        probes.precede(Worker, "work", lambda: probes.on_runtime_thread() and runs.put(1))
        # Work that is merely due waits until the process has used some CPU time.
        ask = [partial(sum, range(2_000_000)), partial(probes.core.call_work_by, 0)]
        restart = [probes.core.reopen_threads, probes.core.resume_threads]
        for action in actions:
            probes.core.halt_threads(2**62)  # a collection would end the hold of a thread that is in our work
            gc.collect(0)
            runs = SimpleQueue()
            make_garbage()
            list(map(operator.call, [*restart, action, *ask, runs.get]))
        gc.collect()
        assert places == ["host"] * 10, places
    """)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this build always has a GIL")
def test_the_free_threaded_build_keeps_its_gil_off(lab):
    lab.start_daemon()
    lab.run(
        """
        import sys, forksafe_prof as fp, probes

        def check():
            wait_for(probes.connected)
            assert not sys._is_gil_enabled()

        with fp.trace("t.json"):
            probes.reap(probes.fork(check))
        check()
        """,
        env={"FSPROF": "1", "PYTHON_GIL": None},
    )


@pytest.mark.parametrize("process", ["the armed parent", "a child that was forked from C beside a thread"])
def test_faulthandler_still_prints_the_programs_stack(lab, process):
    out = lab.run(f"""
        import ctypes, faulthandler, threading, forksafe_prof as fp, probes

        def dump():
            probes.mark("rebuilds a child")
            faulthandler.dump_traceback(1)

        fp.start()
        if {process!r} == "the armed parent":
            trap = probes.Trap(probes.CONFIG)
            trap.wait()
            dump()
            trap.release()
        else:
            done = probes.Latch()
            (thread := threading.Thread(target=done.wait)).start()
            def is_asleep():
                with open(f"/proc/self/task/{{thread.native_id}}/stat", "rb") as file:
                    code = _sys._current_frames()[thread.ident].f_code
                    return code is done.wait.__code__ and b") S" in file.read()
            wait_for(is_asleep)
            probes.reap(ctypes.PyDLL(None).fork() or probes.finish_child(dump))
            done.open()
    """)
    assert " in dump\n" in out


def test_the_numbers_that_a_program_gets_for_its_files_are_undisturbed_by_sampling(lab):
    """The sampler opens files all the time, and more of them for each new thread."""
    lab.start_daemon()
    lab.run("""
        import os, forksafe_prof as fp, probes
        numbers = set()

        def open_files():
            for _ in range(200):
                numbers.add(fd := os.dup(0))
                os.close(fd)

        open_files()
        with fp.trace("t.json", rate=10_000):
            wait_for(probes.connected)
            probes.await_callbacks(probes.MONITOR, 2)  # it lists FSPROF_DIR when that has changed
            looks, ticks = probes.rounds(probes.SAMPLER) + 500, probes.rounds(probes.MONITOR) + 3
            while probes.rounds(probes.SAMPLER) < looks or probes.rounds(probes.MONITOR) < ticks:
                open_files()
                probes.on_another_thread(open_files)
        assert len(numbers) == 1, numbers
    """)
