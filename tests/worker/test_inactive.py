"""Where the C module cannot be had, importing us does not raise, and the API does nothing and says why."""

import inspect
import json
import shutil
import sysconfig
import textwrap
from pathlib import Path

import pytest

import forksafe_prof
from forksafe_prof._worker import inactive

WHOLE_API = """
import os, forksafe_prof.auto, forksafe_prof as fp

@fp.span
def function(): return 1
@fp.span("name", size=1)
def generator(): yield 1
@fp.span("name")
async def coroutine(): return 1
class Owner:
    @fp.span("name")
    @classmethod
    def method(cls): return 1

fp.start(), fp.set_role("role")
with fp.trace("inactive.json", rate=10) as result, fp.fork_guard(), fp.span("name", name=1) as opened:
    fp.instant("mark"), fp.counter("number", 1), fp.step()
    assert isinstance(opened, fp.span) and function() == next(generator()) == Owner.method() == 1
    try: coroutine().send(None)
    except StopIteration as end: assert end.value == 1
fp.stop()
try: fp.trace("inactive.txt")
except fp.FsprofError: pass
else: raise AssertionError("a bad name was accepted")
assert result.path == os.path.abspath("inactive.json") and result.processes == []
assert not os.path.exists(result.path)
status = fp.status()
(problem,) = status["problems"]
assert (status["state"], status["role"], problem["name"]) == ("off", "role", "import")
assert result.error == (None if os.environ.get("FSPROF") == "0" else problem["message"])
os.write(1, problem["message"].encode() + b"\\n")
"""

SUBINTERPRETER = f"""
import sys
def in_a_subinterpreter(isolated):
    if sys.version_info >= (3, 13):
        import _interpreters as interpreters
        made = interpreters.create("isolated" if isolated else "legacy")
    else:
        import _xxsubinterpreters as interpreters
        made = interpreters.create(isolated=isolated)
    failure = interpreters.run_string(made, {WHOLE_API!r})
    assert failure is None, failure.errdisplay
    interpreters.destroy(made)
"""


@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.parametrize("env", [{}, {"FSPROF": "1"}])
def test_a_subinterpreter_imports_us_before_or_after_the_main_one_and_leaves_it_alone(lab, isolated, env):
    program = f"""
        in_a_subinterpreter({isolated})
        import os, forksafe_prof.auto, forksafe_prof as fp
        with fp.trace("t.json"), fp.span("before"):
            in_a_subinterpreter({isolated})
            os.waitpid(os.fork() or (fp.instant("child"), os._exit(0)), 0)
            fp.span("after")(lambda: None)()
        assert (fp.status()["state"], fp.status()["problems"], os.environ["FSPROF"]) == ("armed", [], "1")
    """
    done = lab.start(SUBINTERPRETER + textwrap.dedent(program), env=env).finish()
    first, second = done.stdout.splitlines()
    assert first == second and "from a subinterpreter" in first
    assert done.stderr == f"forksafe_prof: {first}\n" * 2
    trace = lab.trace("t.json")
    assert [span["name"] for span in trace.spans()] == ["before", "after"]
    assert [event["name"] for event in trace.find(ph="i")] == ["child"]


LIBRARY = "core" + sysconfig.get_config_var("EXT_SUFFIX")
# A file in the C module's place, its text, and a piece of the reason.
DAMAGES = {
    "missing": ("other", "", "No module named 'forksafe_prof._native.core'"),
    "not a library": (LIBRARY, "text " * 100, LIBRARY),
    "failing": ("core.py", "raise OSError('no set-up')", "no set-up"),
    "of another version": ("core.py", "", "forksafe_prof._native.core"),
}


def install_with(lab, name, text):
    """Later processes get a copy of the package that has this file in place of the C module."""
    copy = lab.site / "forksafe_prof"
    left_out = shutil.ignore_patterns(
        "*.so", "*.[ch]", "*.pyc.*"
    )  # another test may be about to rename a .pyc
    shutil.copytree(Path(forksafe_prof.__file__).parent, copy, ignore=left_out)
    (copy / "_native" / name).write_text(text)


@pytest.mark.parametrize("damage", DAMAGES)
def test_without_a_working_c_module_the_program_runs_and_commands_say_why(lab, damage):
    name, text, cause = DAMAGES[damage]
    install_with(lab, name, text)
    done = lab.start(WHOLE_API).finish()
    assert cause in done.stdout and "reinstall" in done.stdout
    assert done.stderr == f"forksafe_prof: {done.stdout}"
    assert lab.run(WHOLE_API, env={"FSPROF": "0"}) == done.stdout
    assert lab.fsprof("doctor", code=1).stderr == f"fsprof: {done.stdout}"
    run = lab.fsprof("run", "-o", "t.json", "--", "sh", "-c", "exit 7", code=7)
    assert run.stderr == f"fsprof: the command runs untraced, and {done.stdout}"


def test_without_the_c_module_help_and_json_have_no_traceback(lab):
    install_with(lab, "other", "")
    line = lab.fsprof("--help", code=1).stderr
    check = {"name": "python", "status": "failed", "message": line.removeprefix("fsprof: ").strip()}
    assert json.loads(lab.fsprof("doctor", "--json", code=1).stdout) == {"ok": False, "checks": [check]}


def test_what_a_signal_handler_raises_during_our_import_reaches_the_program(lab):
    install_with(lab, "core.py", "import signal; signal.raise_signal(signal.SIGUSR1)")
    program = """
        import signal
        def handler(number, frame): raise TimeoutError("from the handler")
        signal.signal(signal.SIGUSR1, handler)
        try: import forksafe_prof
        except TimeoutError as error: tell(error)
    """
    assert lab.run(program) == "from the handler\n"


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def test_the_inactive_api_has_the_names_parameters_and_status_of_the_real_one(lab):
    names = inactive.public_names(ImportError(), None)
    assert {*names, "FsprofError"} == set(forksafe_prof.__all__)
    for name, stand_in in names.items():
        real = getattr(forksafe_prof, name)
        assert parameters(stand_in) == parameters(real), name
        if isinstance(real, type):
            for method in ("__enter__", "__exit__", "__copy__", *(n for n in dir(real) if n[0] != "_")):
                assert hasattr(stand_in, method) == hasattr(real, method), (name, method)
    unarmed = json.loads(lab.run("import json, forksafe_prof; tell(json.dumps(forksafe_prof.status()))"))
    assert inactive.status() | {"problems": []} == unarmed
