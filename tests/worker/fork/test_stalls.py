"""A runtime thread loses its core at a fork, as it does in a container that has used up its CPU quota."""

import pytest

from tests.worker.fork import THREADED, THREADS


def test_a_child_forked_from_c_does_not_wait_for_a_thread_that_stalled_in_the_interpreter(lab):
    """It would for the GIL, or without one, for that thread to stop for a collection."""
    out = lab.run("""
        import ctypes, functools, gc, operator, probes
        from forksafe_prof._worker.worker import Worker
        with_gil, without_gil = ctypes.PyDLL(None), ctypes.CDLL(None)
        stalls = []

        def stall():
            if stalls:
                with_gil.usleep(stalls.pop())

        def forks():
            # The config thread is asking for the GIL, and gets it as the fork begins.
            calls = [functools.partial(stalls.append, 300_000), *probes.summon_config_thread()]
            for _ in range(3):
                *_, pid = map(operator.call, [*calls, without_gil.fork])
                probes.reap(pid or probes.finish_child(gc.collect))

        probes.enter("recording")
        probes.precede(Worker, "work", stall)
        probes.on_another_thread(forks)
        tell("done")
    """)
    assert out == "done\n"


@pytest.mark.parametrize("thread", THREADS)
def test_a_fork_from_c_goes_ahead_of_a_thread_that_is_stuck_without_the_gil(lab, thread):
    out = lab.run(f"""
        import ctypes, os, probes
        probes.enter("recording")
        trap = probes.Trap({thread!r})
        trap.wait()
        probes.reap(ctypes.CDLL(None).fork() or os._exit(0))
        trap.release()
        tell("done")
    """)
    assert out == "done\n"


def test_a_thread_that_was_only_slow_to_leave_is_waited_for_by_later_forks(lab):
    program = """
    import forksafe_prof.auto, probes

    def overruns_of(forks, deadline_ns):
        probes.protocol.deadline_ns = deadline_ns
        before = probes.problems().get("fork-overrun", 0)
        for _ in range(forks):
            probes.reap(probes.fork())
        return probes.problems().get("fork-overrun", 0) - before

    for _ in range(10):
        wait_for(lambda: overruns_of(1, deadline_ns=0))
        assert overruns_of(5, deadline_ns=60 * 10**9) == 0
    """
    lab.run(program, env=THREADED)
