"""One thread makes a subinterpreter, and another runs it. Up to 3.12 its state keeps the maker's id."""

import json
import sys

import pytest

INTERPRETERS = f"""
    import os, sys, threading
    import {"_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"} as interpreters

    entered, left = os.pipe(), os.pipe()
    CODE = f"import os\\ndef inside(): os.write({{entered[1]}}, b'x'); os.read({{left[0]}}, 1)\\ninside()"

    def start(function, *args):
        thread = threading.Thread(target=function, args=args, daemon=True)
        thread.start()
        return thread
"""


@pytest.mark.parametrize("maker", ["main", "living thread", "ended thread"])
def test_it_is_shown_under_whichever_thread_runs_it_now(reader_lab, maker):
    program = """
    import queue
    from reader_driver import Reader, park
    made, reader = queue.SimpleQueue(), Reader()

    def make():
        made.put(interpreters.create())
        if sys.argv[1] == "living thread": threading.Event().wait()
    if sys.argv[1] == "main": make()
    elif sys.argv[1] == "living thread": start(make)
    else: start(make).join()
    interpreter = made.get()

    def check(runner):
        os.read(entered[0], 1)
        made.put([each.tid == runner for each in reader.threads() if "inside" in each.names])
        os.write(left[1], b"x")

    def run():
        checker = start(check, threading.get_native_id())
        interpreters.run_string(interpreter, CODE)
        checker.join()
        tell(*made.get())

    park()  # so that stacks lie on both sides of the runner's
    start(lambda: (park(), run())).join()
    run()
    start(run).join()
    os._exit(0)
    """
    assert reader_lab.run(INTERPRETERS + program, maker).split() == ["True"] * 3


def test_stacks_does_not_give_its_frames_to_the_maker(lab):
    program = """
    import forksafe_prof.auto
    runner = start(interpreters.run_string, interpreters.create(), CODE)
    os.read(entered[0], 1)
    tell(runner.native_id); hear()
    """
    job = lab.start(INTERPRETERS + program)
    runner = int(job.hear())
    (process,) = json.loads(lab.fsprof("stacks", "--json", "--timeout", "10s").stdout)["workers"]
    assert [thread["tid"] for thread in process["threads"] if thread["interpreter"]] == [runner]
