"""A trace() block undoes only its own arming."""

import pytest

# Steps in order: a capital enters that block, on a thread of its own, and a small letter leaves it.
# After each comes whether the process is then armed.
ORDERS = {
    "A start a stop": "1110",
    "start A a": "111",
    "A B a b": "1110",
    "A B b a": "1110",
    "A B a start b": "11111",
    "A stop start a": "1011",
    "start A stop B b a": "110110",
    "start stop A a": "1010",
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_process_is_armed_while_anyone_wants_that(lab, order):
    program = f"""
        import threading, forksafe_prof as fp
        blocks = {{name: fp.trace(name + ".json") for name in "ab"}}
        actions = {{"start": fp.start, "stop": fp.stop}}
        for name, block in blocks.items():
            actions |= {{name.upper(): block.__enter__, name: block.__exit__}}
        for step in {order.split()}:
            thread = threading.Thread(target=actions[step])
            thread.start(), thread.join()
            tell(int(fp.status()["state"] != "off"))
    """
    assert "".join(lab.start(program).finish().stdout.split()) == ORDERS[order]


def test_a_child_that_was_forked_inside_a_block_stays_armed_after_one_of_its_own(lab):
    program = """
        import os, forksafe_prof as fp
        with fp.trace("parent.json"):
            reader, writer = os.pipe()
            pid = os.fork()
        if pid:
            os.write(writer, b"x"), os.wait()
        else:
            os.read(reader, 1)
            with fp.trace("child.json"): pass
        tell(fp.status()["state"])
    """
    assert lab.run(program) == "armed\noff\n"


@pytest.mark.parametrize("inside", ["owner.begin", "owner.wait_for_saves"])
def test_a_signal_handlers_timeout_at_either_end_of_a_block_reaches_the_program(lab, inside):
    program = f"""
        import signal, forksafe_prof as fp
        from forksafe_prof._spool import owner
        def handler(number, frame): raise TimeoutError("from the handler")
        signal.signal(signal.SIGUSR1, handler)
        {inside} = lambda *args, **options: signal.raise_signal(signal.SIGUSR1)
        try:
            with fp.trace("t.json"): pass
        except TimeoutError as error:
            tell(error, fp.status()["state"])
    """
    assert lab.run(program) == "from the handler off\n"
