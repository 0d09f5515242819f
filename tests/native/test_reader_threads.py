"""Which threads the reader finds, and their ids, names and GILs."""

import sys

import pytest

from tests.support import FREE_THREADED


def test_threads_come_oldest_first_with_their_ids_and_the_gils_holder(reader_lab):
    program = """
    import os, sys
    from reader_driver import Reader, park
    reader, threads = Reader(), []
    for count in (1, 40):  # the second list is read with what was learnt from the first
        threads += [park() for _ in range(count)]
        read = reader.threads()
        assert [each.tid for each in read] == [os.getpid()] + [thread.native_id for thread in threads]
    tell(*[each.tid == os.getpid() for each in read if each.holds_gil])
    """
    assert reader_lab.run(program).split() == ([] if FREE_THREADED else ["True"])
    if FREE_THREADED:
        assert reader_lab.run(program, env={"PYTHON_GIL": "1"}).split() == ["True"]


def test_a_name_is_found_wherever_the_thread_object_keeps_it(reader_lab):
    program = r"""
    import sys, threading
    from reader_driver import Reader, park
    reader = Reader()
    def names(): return [thread.name for thread in reader.threads()]

    plain, with_dict, crowded, replaced, odd = (park(name) for name in ("plain", "\u4e2d", "c", "r", "o"))
    vars(with_dict)
    for number in range(100): setattr(crowded, f"attribute{number}", number)
    replaced.__dict__ = {1: 2} | vars(replaced)
    odd._name = 5
    assert names() == ["MainThread", "plain", "\u4e2d", "c", "r", ""], names()
    threading.current_thread().name = plain.name = with_dict.name = crowded.name = "new"
    assert names()[:4] == ["new"] * 4
    del sys.modules["threading"]
    assert names() == ["MainThread"] + [""] * 5
    """
    reader_lab.run(program)


def test_a_thread_that_has_yet_to_run_is_not_shown_under_its_starters_id(reader_lab):
    program = """
    import ctypes, os
    from reader_driver import Reader
    api = ctypes.pythonapi
    api.PyInterpreterState_Get.restype = ctypes.c_void_p
    unstarted = getattr(api, "_PyThreadState_Prealloc", api.PyThreadState_New)
    unstarted(ctypes.c_void_p(api.PyInterpreterState_Get()))
    assert [(thread.tid, thread.names[0]) for thread in Reader().threads()] == [(os.getpid(), "<module>")]
    """
    reader_lab.run(program)


@pytest.mark.parametrize("forker", ["main", "thread"])
@pytest.mark.parametrize("imported", ["before", "after"])
def test_after_a_fork_from_c_the_forker_has_its_new_id_and_lost_threads_are_left_out(
    reader_lab, forker, imported
):
    program = """
    import _thread, ctypes, os, sys, tempfile, threading, typing
    if sys.argv[2] == "before": import reader_driver

    def fork():
        if child := ctypes.PyDLL(None).fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        from reader_driver import Reader
        tell([(thread.tid == os.getpid(), thread.names[-2]) for thread in Reader().threads()])
        os._exit(0)

    import gc; gc.disable()  # without a GIL, a collection would wait for the lost threads
    never = threading.Lock()
    never.acquire()
    def on_thread():
        wait_for(lambda: sys._current_frames()[threading.main_thread().ident].f_code.co_name == "rest")
        fork()
    def rest(): never.acquire()

    other = threading.Thread(target=rest, daemon=True)
    other.start()
    wait_for(lambda: sys._current_frames()[other.ident].f_code.co_name == "rest")
    if sys.argv[1] == "main": fork()
    threading.Thread(target=on_thread).start()
    rest()
    """
    assert reader_lab.run(program, forker, imported) == "[(True, 'fork')]\n"


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_forked_child_is_read_by_its_pid_until_it_ends(reader_lab, fork):
    program = f"""
    import ctypes, os
    from reader_driver import Reader, park
    reading, writing = os.pipe()
    def in_child(): os.read(reading, 1)

    park()
    if not (child := {fork}()):
        in_child()
        os._exit(0)
    reader = Reader(child)
    wait_for(lambda: [thread.names[-1] for thread in reader.threads()] == ["in_child"])
    assert [(thread.tid, thread.name) for thread in reader.threads()] == [(child, "MainThread")]
    assert reader.fault() is None
    os.write(writing, b"x"), os.waitpid(child, 0)
    assert (reader.threads(), reader.fault()) == ([], b"it has ended")
    """
    reader_lab.run(program)


def test_a_subinterpreter_is_read_with_its_own_gil(reader_lab):
    has_own_gil = sys.version_info >= (3, 12)
    body = "pass" if has_own_gil else "time.sleep(1)"  # 3.11 cannot ask another interpreter for the GIL
    program = f"""
    import os, threading
    import {"_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"} as interpreters
    from reader_driver import Reader

    def enter():
        code = "import time\\ndef spin():\\n while True: {body}\\nspin()"
        interpreters.run_string(interpreters.create(), code)

    thread = threading.Thread(target=enter)
    thread.start()
    reader = Reader()
    def spinning(): return [each for each in reader.threads() if each.names[-1:] == ["spin"]]
    (inside,) = wait_for(spinning)
    assert (inside.tid, inside.interpreter, inside.names) == (thread.native_id, 1, ["<module>", "spin"])
    assert [each.names[-1] for each in reader.threads() if each.tid == inside.tid] == ["enter", "spin"]
    tell(inside.holds_gil, reader.own().holds_gil)
    os._exit(0)
    """
    expected = "0 0" if FREE_THREADED else "1 1" if has_own_gil else "0 1"
    assert reader_lab.run(program).strip() == expected
