"""No child is left with half an import of ours, wherever in it another thread forks."""

import textwrap

import pytest

from tests.worker.fork import THREADED

# Each import is listed, unless it is inside a `late_imports` block.
EVERY_IMPORT = """
import os, sys, forksafe_prof as fp
from forksafe_prof._base.late_imports import late_imports
from forksafe_prof._native import core

def listen(event, args):
    if event == "import" and late_imports not in map(type, core.thread_state_dict()):
        tell(args[0])
sys.addaudithook(listen)

class Failing:
    def __repr__(self): raise ValueError
def generator(): yield
async def coroutine(): pass

def use_marks():
    for function in (len, generator, coroutine, staticmethod(len)):
        fp.span("name")(function)
    with fp.fork_guard(), fp.span("n\\xe4me \\ud800", value=Failing()):
        fp.instant(Failing()), fp.counter("name", Failing()), fp.step(), fp.set_role("r\\xf4le"), fp.status()
"""


@pytest.mark.parametrize(
    "env", [{"FSPROF": "0"}, {}, {"FSPROF_FLIGHT": "5s", "FSPROF_CONFIG": "config.toml"}]
)
def test_the_api_imports_nothing_that_a_child_could_not_forget(lab, env):
    (lab.folder / "config.toml").write_text("rate = 50")
    body = """
        use_marks()
        for bad in ({"path": "no/t.json"}, {"rate": "fast"}, {"misspelt": 1}):
            try: fp.trace(**bad)
            except fp.FsprofError: pass
        for path, python in zip(("t.json", "t.json.gz", "t.pftrace", None), ("sample", "calls", "off", None)):
            for _ in range(2):  # the second replaces a file
                with fp.trace(path, python=python):
                    use_marks()
                    os.waitpid(os.fork() or (use_marks(), os._exit(0)), 0)
        fp.start()
        if fp.status()["config"]:  # Python work reads each
            for text in (b"a = 0x1f\\nb = 2000-01-01T07:32:00Z\\nc = '\\xff'", b"rate = [", b"rate = 1e2"):
                before = fp.status()
                with open("new.toml", "wb") as file: file.write(text)
                os.replace("new.toml", "config.toml")
                wait_for(lambda: any(fp.status()[key] != before[key] for key in ("problems", "settings")))
        fp.stop()
    """
    assert lab.run(EVERY_IMPORT + textwrap.dedent(body), env=env | THREADED) == ""


def test_a_capture_from_outside_imports_nothing(lab):
    lab.start_daemon()
    body = """
        fp.start()
        wait_for(lambda: fp.status()["connected"])
        tell("ready")
        wait_for(lambda: fp.status()["collectors"])
        use_marks()
    """
    worker = lab.start(EVERY_IMPORT + textwrap.dedent(body))
    assert worker.hear() == "ready"
    lab.start_fsprof("trace", "-d", "1m", "--python", "calls")
    assert worker.finish().stdout == ""


# `fork_inside_imports(action)` runs the action on a thread, which stops as the code of each module that it
# imports is about to run. The main thread forks meanwhile. Each child checks its modules, and calls `use` if
# the file's name ends in `used_in`.
FORKING = """
import _thread, os, sys
from _frozen_importlib import _module_locks
start_thread, make_lock, get_ident = _thread.start_new_thread, _thread.allocate_lock, _thread.get_ident

def check_modules():
    assert not [name for name, lock in _module_locks.items() if getattr(lock(), "owner", None)]
    for name, module in sys.modules.items():
        spec, (package, _, attribute) = getattr(module, "__spec__", None), name.rpartition(".")
        assert not getattr(spec, "_initializing", False), name
        if package and spec and spec.name == name:
            assert hasattr(sys.modules[package], attribute), name
        for value in getattr(module, "__dict__", {}).values():
            if type(value) is type(sys) and getattr(value.__spec__, "_initializing", False):
                raise AssertionError(f"{name} refers to the half-made {value.__name__}")

def in_child():
    try:
        if is_child_checked:
            check_modules()
            if stopped_in.endswith(used_in): use()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
os.register_at_fork(after_in_child=in_child)  # before ours, as a library's can be
is_child_checked = False

def fork_inside_imports(action):
    global stopped_in, is_child_checked
    stopped, resumed, main = make_lock(), make_lock(), get_ident()
    stopped.acquire(), resumed.acquire()
    def stop(event, args):
        global stopped_in
        if event == "exec" and get_ident() != main and args[0].co_filename.endswith(".py"):
            stopped_in = args[0].co_filename
            stopped.release(), resumed.acquire()
    def run():
        global stopped_in
        try: action()
        finally: stopped_in = None; stopped.release()
    sys.addaudithook(stop)
    start_thread(run, ())
    is_child_checked = True
    while stopped.acquire() and stopped_in:
        assert os.waitpid(os.fork() or os._exit(0), 0)[1] == 0, stopped_in
        if stopped_in.endswith(used_in): tell("used")
        resumed.release()
"""


def run(lab, body, env=None):
    return lab.run(FORKING + textwrap.dedent(body), env=THREADED | (env or {}))


def test_a_child_can_use_every_module_that_the_end_of_a_trace_was_importing(lab):
    body = """
        import forksafe_prof as fp
        used_in = ("json/encoder.py", "_export/timeline.py")
        def use():
            import dataclasses, gzip, inspect, json
            assert json.decoder.JSONDecodeError is json.JSONDecodeError
            from forksafe_prof._export.export import finish
        def action():
            with fp.trace("t.json"): fp.instant("mark")
        fork_inside_imports(action)
    """
    assert run(lab, body) == "used\n" * 2
    assert len(lab.trace("t.json").find(name="mark")) == 1


def check_forks_inside_start(lab, first_line=""):
    (lab.folder / "config.toml").write_text("rate = 50")
    body = f"""
        {first_line}
        import forksafe_prof as fp
        used_in = "tomllib/_parser.py"
        def use():
            import tomllib
            assert tomllib.loads("a = 1") == {{"a": 1}}
        fork_inside_imports(fp.start)
        tell(fp.status()["settings"]["rate"], *fp.status()["problems"])
    """
    assert run(lab, body, {"FSPROF_CONFIG": "config.toml"}) == "used\n50.0\n"


def test_a_child_can_use_every_module_that_start_was_importing(lab):
    check_forks_inside_start(lab)


def test_a_child_keeps_the_programs_own_half_imported_module(lab):
    (lab.folder / "config.toml").touch()
    (lab.folder / "arming.py").write_text("import forksafe_prof.auto")
    body = """
        import forksafe_prof
        used_in = "tomllib/_parser.py"
        def check_modules(): pass
        def use(): assert "arming" in sys.modules and "tomllib" not in sys.modules
        fork_inside_imports(lambda: __import__("arming"))
    """
    assert run(lab, body, {"FSPROF_CONFIG": "config.toml"}) == "used\n"


# `hold_inside` runs the action on a thread, and returns once that is about to run the file's code.
# The function that it returns lets the action finish.
HOLDING = """
        def hold_inside(file, action):
            stopped, resumed, pid = make_lock(), make_lock(), os.getpid()
            stopped.acquire(), resumed.acquire()
            def stop(event, args):
                if event == "exec" and os.getpid() == pid and args[0].co_filename.endswith(file):
                    stopped.release(), resumed.acquire()
            sys.addaudithook(stop)
            start_thread(lambda: (action(), stopped.release()), ())
            stopped.acquire()
            return lambda: (resumed.release(), stopped.acquire())
"""


@pytest.mark.parametrize(
    ("fork", "action"),
    [
        ("os.fork", "import json"),
        ("ctypes.PyDLL(None).fork", "with fp.trace('parent.json'): pass"),
    ],
)
def test_a_trace_in_a_child_does_not_wait_for_the_import_of_a_lost_thread(lab, fork, action):
    body = f"""
        import ctypes, signal, forksafe_prof as fp
        def action():
            {action}
        finish = hold_inside("json/encoder.py", action)
        if {fork}() == 0:
            if {fork} is os.fork:  # this thread gets the lost one's stack, and so its id
                (begun := make_lock()).acquire()
                start_thread(lambda: (begun.release(), signal.pause()), ())
                begun.acquire()
            with fp.trace("child.json"): fp.instant("mark")
            check_modules()
            os._exit(0)
        assert os.wait()[1] == 0
        finish()
    """
    run(lab, HOLDING + body)
    assert len(lab.trace("child.json").find(name="mark")) == 1


def test_the_import_of_a_living_thread_is_not_forgotten(lab):
    body = """
        import forksafe_prof as fp
        finish = hold_inside("/colorsys.py", lambda: __import__("colorsys"))
        with fp.trace("t.json"): pass
        assert "colorsys" in sys.modules and "colorsys" in _module_locks
        finish()
    """
    run(lab, HOLDING + body)


def test_nor_is_that_of_a_thread_which_an_earlier_hook_has_started_in_the_child(lab):
    body = """
        def restart():
            global finish
            finish = hold_inside("/colorsys.py", lambda: __import__("colorsys"))
        os.register_at_fork(after_in_child=restart)
        import forksafe_prof as fp
        if os.fork() == 0:
            with fp.trace("t.json"): pass
            assert "colorsys" in sys.modules
            finish()
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run(lab, HOLDING + body)
