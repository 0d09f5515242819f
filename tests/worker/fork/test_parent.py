"""What can go wrong in the process that forks."""

import pytest

from tests.worker.fork import OVERRUNNING, THREADED


@pytest.mark.parametrize("order", ["ours first", "theirs first"])
def test_a_fork_does_not_hang_on_locks_that_other_hooks_hold(lab, order):
    """The config thread has its work to finish, and a problem to report, while the `before` hooks run."""
    lab.run(f"""
        import os, forksafe_prof as fp, probes
        if {order!r} == "ours first":
            fp.start()
        import concurrent.futures.thread, logging
        logging.basicConfig(level=logging.DEBUG)
        fp.start()

        trap = probes.Trap(probes.CONFIG, then=lambda: 1 / 0)
        trap.wait()
        probes.precede(probes.core, "halt_threads", trap.release)
        probes.reap(probes.fork(logging.getLogger, "child"))
        assert probes.problems() == {{"internal": 1}}, probes.problems()
    """)


def test_hooks_and_our_work_never_import_log_warn_or_print(lab):
    """Through a connection, a broken config file, a whole capture, and forks with and without an overrun."""
    config = lab.folder / "config.toml"
    config.write_text("rate = 500\n")
    lab.start_daemon()
    program = lab.start(
        """
        import builtins, logging, os, sys, warnings
        import forksafe_prof as fp, probes

        forking = False

        def forbid(owner, name):
            def check():
                if forking or probes.in_our_work():
                    os.write(2, f"{name} from {sys._getframe(2)}\\n".encode())
            probes.precede(owner, name, check)

        class Stream:
            write = flush = lambda *args: None

        def fork():
            global forking
            forking = True
            pid = os.fork()
            forking = False
            if not pid:
                probes.finish_child(wait_for, probes.connected)
            probes.reap(pid)

        fp.start()
        sys.stdout = sys.stderr = Stream()
        sys.excepthook = lambda kind, error, _: os.write(2, repr(error).encode())
        for owner, name in [
            (builtins, "__import__"), (sys.modules["_frozen_importlib"], "_find_and_load"),
            (logging.Logger, "isEnabledFor"), (warnings, "warn"), (Stream, "write"),
        ]:
            forbid(owner, name)
        wait_for(probes.connected)
        with open("config.toml", "a") as file:
            file.write('python = "\\\\u00e9"\\nwhen = 2000-01-01T00:00:00Z\\nwhat = [')
        wait_for(lambda: "config" in probes.problems())
        tell("ready")
        wait_for(lambda: fp.status()["state"] == "recording")
        fork()
        trap = probes.Trap(probes.SAMPLER)
        trap.wait()
        fork()
        trap.release()
        assert "fork-overrun" in probes.problems()
        tell("forked")
        wait_for(lambda: probes.runtime_threads() == [probes.MONITOR])
        """,
        env=OVERRUNNING | {"FSPROF_CONFIG": config},
    )
    assert program.hear() == "ready"
    capture = lab.start_fsprof("trace", "-d", "10m", "-o", "t.json")
    assert program.hear() == "forked"
    capture.process.terminate()
    capture.finish(None)
    assert program.finish().stderr == ""


def children_by_span(trace, name):
    return sorted(span["pid"] for span in trace.spans(name=name))


def test_two_threads_inside_the_hooks_at_once_both_fork(lab):
    """Neither leaves the `before` hook until both have claimed the guard."""
    out = lab.run(
        """
        import threading, forksafe_prof as fp, probes
        # A thread that comes late stands back for half of this deadline, so that our threads get a turn.
        halt = probes.core.halt_threads
        probes.core.halt_threads = lambda _: halt(probes.core.now_ns() + 200_000_000) or True
        guard, both_inside = probes.protocol.guard, threading.Barrier(2)
        acquire = guard.acquire_exclusive

        def acquire_and_meet(*args):
            result = acquire(*args)
            both_inside.wait()
            return result

        def fork():
            tell(probes.reap(probes.fork(probes.mark, "child")))

        with fp.trace("t.json"):
            guard.acquire_exclusive = acquire_and_meet
            thread = threading.Thread(target=fork)
            thread.start()
            fork()
            thread.join()
            probes.await_callbacks(probes.SAMPLER)
            wait_for(lambda: probes.runtime_threads() == [probes.MONITOR, probes.SAMPLER])
            assert probes.problems() == {}
        """,
        env=THREADED,
    )
    assert children_by_span(lab.trace("t.json"), "child") == sorted(map(int, out.split()))
    assert len(out.split()) == 2


PLACES = {
    "a signal handler": """
        signal.signal(signal.SIGUSR1, fork)
        signal.raise_signal(signal.SIGUSR1)
    """,
    "the handler of a signal that came in our hook": """
        signal.signal(signal.SIGUSR1, fork)
        probes.precede(probes.core, "halt_threads", once(signal.raise_signal, signal.SIGUSR1))
        if os.fork() == 0:
            os._exit(0)
    """,
    "a finalizer": """
        cycle = type("Cycle", (), {"__del__": fork})()
        cycle.itself = cycle
        del cycle
        gc.collect()
    """,
    "fork_guard": """
        with fp.fork_guard(), fp.fork_guard():
            fork()
    """,
    "the repr of a span's argument": """
        with fp.span("outer", argument=type("Forks", (), {"__repr__": lambda self: fork() or ""})()):
            pass
    """,
    "a call that holds the runtime's lock": """
        probes.precede(Worker, "reconsider", once(fork))
        fp.set_role("forker")
    """,
    "our own hook": """
        probes.precede(probes.core, "reopen_threads", once(fork))
        probes.reap(probes.fork())
    """,
    "the config thread": """
        probes.in_work(fork, probes.CONFIG)
    """,
    "our work on the main thread": """
        probes.in_work(fork)
    """,
    "the handler of a signal that came in our work": """
        signal.signal(signal.SIGUSR1, fork)
        probes.in_work(lambda: signal.raise_signal(signal.SIGUSR1))
    """,
}


@pytest.mark.parametrize("place", PLACES)
def test_a_fork_from_an_awkward_place_neither_hangs_nor_loses_its_child(lab, place):
    out = lab.run(
        f"""
        import gc, os, signal, forksafe_prof as fp, probes
        from forksafe_prof._worker.worker import Worker
        children = []

        def fork(*ignored):
            children.append(probes.fork(probes.mark, "child"))

        def once(function, *args):
            left = [function]
            return lambda: left and not probes.in_our_work() and left.pop()(*args)

        capture = fp.trace("t.json").__enter__()
        {PLACES[place]}
        wait_for(lambda: children)
        tell(*map(probes.reap, children))
        probes.await_callbacks(probes.SAMPLER)
        # The config thread cannot leave for its own fork, and says so.
        expected = {{"fork-overrun": 1}} if {place!r} == "the config thread" else {{}}
        assert probes.problems() == expected, probes.problems()
        capture.__exit__()
        """,
        env=THREADED,
    )
    assert children_by_span(lab.trace("t.json"), "child") == [int(out)]


def test_a_child_forked_inside_fork_guard_can_leave_the_block_and_fork_again(lab):
    lab.run(
        """
        import os, threading, forksafe_prof.auto, forksafe_prof as fp, probes

        def fork_from_a_thread():
            thread = threading.Thread(target=lambda: probes.reap(probes.fork()))
            thread.start()
            thread.join()
            assert probes.problems() == {}

        with fp.fork_guard():
            pid = os.fork()
        if not pid:
            probes.finish_child(fork_from_a_thread)
        probes.reap(pid)
        fork_from_a_thread()
        """,
        env=THREADED,
    )


@pytest.mark.parametrize("raiser", ["an earlier hook", "a later hook", "our hook"])
def test_the_guard_stays_usable_after_an_exception_in_a_before_hook(lab, raiser):
    lab.run(
        f"""
        import os, sys, threading, forksafe_prof as fp, probes
        raiser, raised = {raiser!r}, []

        def interrupt():
            if not raised:
                raised.append(1)
                raise KeyboardInterrupt

        sys.unraisablehook = lambda report: None
        if raiser == "a later hook":
            os.register_at_fork(before=interrupt)
        probes.enter("recording")
        if raiser == "an earlier hook":
            os.register_at_fork(before=interrupt)
        if raiser == "our hook":
            probes.precede(probes.protocol.guard, "acquire_exclusive", interrupt)
        probes.reap(probes.fork())
        assert raised
        probes.await_callbacks(probes.SAMPLER)

        inside, block = probes.Latch(), []

        def guarded():
            with fp.fork_guard():
                inside.open()
                wait_for(probes.fork_is_waiting)
                block.append("finished")

        def check_that_the_fork_waited():
            assert block == ["finished"]

        threading.Thread(target=guarded).start()
        inside.wait()
        probes.reap(probes.fork(check_that_the_fork_waited))
        assert "guard-overrun" not in probes.problems()
        """,
        env=THREADED,
    )


@pytest.mark.parametrize("method", ["halt_threads", "reopen_threads", "resume_threads"])
def test_ctrl_c_in_one_of_our_hooks_reaches_the_program(lab, method):
    out = lab.run(f"""
        import os, signal, probes
        signal.signal(signal.SIGINT, signal.default_int_handler)
        probes.enter("recording")
        parent, left = os.getpid(), [signal.SIGINT]
        probes.precede(probes.core, {method!r},
                       lambda: left and os.getpid() == parent and os.kill(parent, left.pop()))
        try:
            if os.fork() == 0:
                os._exit(0)
            wait_for(lambda: not left)
        except KeyboardInterrupt:
            tell("interrupted", "parent" if os.getpid() == parent else "child")
        assert os.wait()[1] == 0
        probes.await_callbacks(probes.SAMPLER)
        assert probes.problems() == {{}}
    """)
    assert out == "interrupted parent\n"


def test_a_handler_that_exits_during_the_child_hook_ends_the_child(lab):
    """As when a pool terminates a worker that it has only just forked."""
    lab.run("""
        import os, signal, sys, forksafe_prof.auto, probes
        signal.signal(signal.SIGTERM, lambda *args: sys.exit(7))
        probes.precede(probes.protocol.guard, "reset_in_child", lambda: signal.raise_signal(signal.SIGTERM))
        if pid := os.fork():
            probes.reap(pid, 7)
        else:
            wait_for(os.getpid)
            os._exit(0)
    """)


@pytest.mark.parametrize("logging", ["not imported", "imported before", "imported after"])
def test_ctrl_c_while_a_fork_waits_for_the_guard_reaches_the_program(lab, logging):
    """Without us the signal would come outside the fork. Python discards what logging's hooks raise."""
    out = lab.run(
        f"""
        import os, signal, threading, forksafe_prof as fp, probes
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if {logging!r} == "imported before":
            import logging
        fp.start()
        if {logging!r} == "imported after":
            import logging
        inside = probes.Latch()

        def guarded():
            with fp.fork_guard():
                inside.open()
                wait_for(probes.fork_is_waiting)
                signal.raise_signal(signal.SIGINT)

        thread = threading.Thread(target=guarded)
        thread.start()
        inside.wait()
        try:
            probes.fork()
            thread.join()
        except KeyboardInterrupt:
            tell("interrupted")
        assert os.wait()[1] == 0
        """,
        env=THREADED,
    )
    assert out == "interrupted\n"
