"""torch's profiler is restarted now and then, and the window may close in the middle of that."""

PROGRAM = """
    from unittest.mock import Mock
    from forksafe_prof._worker.integrations.torch.operators import Ops, operators

    due = []
    no = Mock(return_value=False)
    context = Mock(is_finished=False, awaits_step=False, spool_prefix="w", capture=Mock(has_ended=no))
    context.integrations = ()
    profiler = Mock(is_in_backward=no, is_wanted_elsewhere=no, is_taken=no, records=lambda *args: [])
    operators._profiler, operators._fault, operators._restart_after_ns = profiler, "", 0
    operators.request(ops := Ops(context))
    poll = context.polls.add.call_args.args[0]
    operators.safe_point()

    profiler.stop.side_effect = lambda: [ops.stop(), due.append(poll())]
    operators.safe_point()
    tell(profiler.start.call_count, due == [None])

    profiler.stop.side_effect = lambda: []
    operators.safe_point()
    tell(profiler.stop.call_count, poll() is None)
"""


def test_the_poll_stays_until_a_profiler_that_was_restarted_has_stopped(lab):
    assert lab.run(PROGRAM) == "2 False\n2 True\n"


def test_the_profiler_is_not_started_again_once_a_child_has_saved_at_its_exit(lab):
    program = PROGRAM.partition("    profiler.stop.side_effect")[0].replace("= ()", "= [library := Mock()]")
    program += """
    library.call_at_exit.call_args.args[0]()
    operators.safe_point()
    tell(profiler.start.call_count, profiler.stop.call_count)
    """
    assert lab.run(program) == "1 1\n"
