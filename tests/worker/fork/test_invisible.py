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

        HAS_TORCH = {bool(importlib.util.find_spec("torch"))}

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
                # Where torch is installed, one of ours waits for its import.
                "finders": [f for f in sys.meta_path if not (HAS_TORCH and "Watcher" in repr(f))],
                "hooks": (sys.excepthook, sys.unraisablehook, sys.gettrace(), sys.getprofile()),
                "tuning": (sys.getswitchinterval(), sys.getrecursionlimit()),
                "collector": (gc.isenabled(), gc.get_threshold()),
                "logging": (logging.root.handlers[:], logging.root.manager.loggerDict.copy()),
                "next descriptor": (fd := os.dup(0), os.close(fd)),
            }}

        def check():
            changed = [name for name, value in snapshot().items() if value != before[name]]
            assert not changed, changed

        def check_in_a_callback():
            wait_for(probes.connected)
            # All are held: with no GIL, one that ran could have the next descriptor open for a moment.
            threads = probes.CALLBACKS if {state!r} == "recording" else [probes.CONFIG]
            traps = [probes.Trap(thread) for thread in threads]
            for trap in traps:
                trap.wait()
            check()
            for trap in traps:
                trap.release()

        before, random_state = snapshot(), random.getstate()
        import forksafe_prof as fp, probes
        probes.enter({state!r})
        check_in_a_callback()
        probes.reap(probes.fork(check_in_a_callback))
        fp.stop()
        check()
        assert random.getstate() == random_state
    """)


FINALIZED = """
        import gc, operator, time, probes
        places = []

        class Cycle:
            def __del__(self):
                places.append("ours" if probes.on_runtime_thread() or in_hook else "host")

        def make_garbage():
            cycle = Cycle()
            cycle.itself = cycle

        def allocate():
            return [[] for _ in range(20_000)]

        in_hook = False
        probes.enter("recording")
        gc.set_threshold(100)
"""


@pytest.mark.parametrize("thread", ["fsprof-config", "fsprof-sampler"])
def test_our_allocations_do_not_run_the_programs_finalizers_on_a_runtime_thread(lab, thread):
    """1. The thread is held in a callback. 2. The program makes garbage. 3. The callback allocates."""
    lab.run(f"""{FINALIZED}
        done = probes.Latch()
        trap = probes.Trap({thread!r}, then=lambda: (allocate(), done.open()))
        trap.wait()
        make_garbage()
        trap.release()
        done.wait()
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

        probes.precede(probes.protocol.threads, "halt", allocate_in_hook)
        probes.reap(probes.fork())
        wait_for(lambda: allocate() and places)
        assert places == ["host"], places
    """)


def test_a_collection_that_the_program_made_due_does_not_run_on_a_runtime_thread(lab):
    """From 3.12 an allocation only asks for a collection. Here C code allocates and then gives up the GIL."""
    lab.run(f"""{FINALIZED}
        from functools import partial
        from itertools import repeat
        actions = [partial(list, map(list, repeat((), 20_000))) for _ in range(10)]
        gc.set_threshold(100, 0)  # the middle generation is due too
        threads = probes.protocol.threads
        for action in actions:
            threads.halt(2**62)  # a collection would end the hold of a thread that is in a callback
            gc.collect(0)
            threads.reopen()
            threads.resume()
            make_garbage()
            list(map(operator.call, [action, partial(time.sleep, 0.005)]))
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
            probes.protocol.threads.halt(2**62)  # so that their states are idle
            dump()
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
