"""A capture can ask for an exit action at any moment of a child's start."""

import pytest


@pytest.mark.parametrize("moment", ["before its finalizers are dropped", "in its loop over after-fork calls"])
def test_the_child_is_unharmed_and_the_action_runs_once(lab, moment):
    out = lab.run(f"""
        import multiprocessing, multiprocessing.util, os, sys
        from forksafe_prof._worker.integrations.multiprocessing import MultiprocessingIntegration
        locks = [multiprocessing.get_context("fork").Lock() for _ in range(2)]  # each has an after-fork call
        integration = MultiprocessingIntegration()

        def ask():
            integration.call_at_exit(lambda: tell("exit"))

        def interrupt(frame, event, value):
            if event == "return" and frame.f_code.co_name == "items" and value:  # it yields the first
                sys.setprofile(None)
                ask()

        is_early = {moment!r}.startswith("before")
        os.register_at_fork(after_in_child=ask if is_early else lambda: sys.setprofile(interrupt))
        child = multiprocessing.get_context("fork").Process(target=tell, args=["run"])
        child.start(), child.join()
        tell(child.exitcode)
    """)
    assert out.split() == ["run", "exit", "0"]
