"""Forks and signals in a program that runs under a tracer or profiler, where 3.11 is easily made to spin."""

import pytest

HOOKS = pytest.mark.parametrize("install", ["sys.settrace", "sys.setprofile"])


@HOOKS
def test_a_fork_with_python_hooks_does_not_wait_for_our_deadline(lab, install):
    """Our threads restart once fork() has returned, or else at a deadline: then the hook would see them."""
    program = f"""
        import os, sys, forksafe_prof.auto
        def threads(): return len(os.listdir("/proc/self/task"))
        seen, heard = [], []
        def hook(): seen.append(threads())
        os.register_at_fork(after_in_parent=hook, after_in_child=hook)
        def listen(frame, event, arg):
            if event == "call": heard.append(frame.f_code.co_name)
        {install}(listen)
        child = os.fork()
        {install}(None)
        if child: os.wait()
        wait_for(lambda: threads() == 2)
        tell(*seen, *heard[-2:])
    """
    assert lab.run(program) == "1 hook threads\n" * 2


@HOOKS
def test_a_signal_handler_that_forks_inside_our_pending_call_does_not_hang(lab, install):
    program = f"""
        import os, signal, sys, forksafe_prof.auto
        from forksafe_prof._native import core
        def work(): pass
        os.register_at_fork(after_in_parent=work, after_in_child=work)
        statuses = []
        def handler(*_):
            child = os.fork()
            work()
            statuses.append(os.waitpid(child, 0)[1]) if child else os._exit(0)
        signal.signal(signal.SIGUSR1, handler)
        {install}(lambda *_: None)
        core.call_on_main_thread(lambda: os.kill(os.getpid(), signal.SIGUSR1))
        tell(*wait_for(lambda: statuses))
    """
    assert lab.run(program) == "0\n"
