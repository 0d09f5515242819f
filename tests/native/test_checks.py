"""A failed check of CPython's layout turns off what rests on it, and says so. The rest goes on working.

A check holds private fields against a public value. So these tests make that value lie while the C module is
imported: a Python one by replacing it, and a C one by renaming it in a copy of the module.
"""

import json
import sys
from pathlib import Path

import pytest

from forksafe_prof._native import core
from tests.support import FREE_THREADED
from tests.worker.fork import THREADED

pytestmark = pytest.mark.usefixtures("probes")

LIARS = """
#include <Python.h>
static int calls;
uint64_t XyThreadState_GetID(PyThreadState *state) { return PyThreadState_GetID(state) + (++calls == 1); }
uint64_t YyThreadState_GetID(PyThreadState *state) { return PyThreadState_GetID(state) + (++calls > 1); }
PyFrameObject *XyEval_GetFrame(void) { return ++calls == 1 ? NULL : PyEval_GetFrame(); }
PyModuleDef *XyModule_GetDef(PyObject *module) { return ++calls == 1 ? NULL : PyModule_GetDef(module); }
"""
C_LIES = {
    "threads and signals": "XyThreadState_GetID",
    "frames": "XyEval_GetFrame",
    "tracemalloc": "XyModule_GetDef",
    "stack": "YyThreadState_GetID",
}
PYTHON_LIES = {
    "GIL": ["sys.getswitchinterval"],
    "garbage collector": ["gc.get_threshold"],
    "fork hooks": ["_warnings._defaultaction", "_warnings._onceregistry"],
}
IMPORT = """
import _ctypes
from _frozen_importlib_external import ExtensionFileLoader, spec_from_file_location

class Liar(ExtensionFileLoader):
    def find_spec(self, name, path, target=None):
        return spec_from_file_location(name, self.path, loader=self) if name == self.name else None

    def exec_module(self, module):
        lies = [(__import__(owner), name) for owner, name in (lie.split(".") for lie in {lies!r})]
        truths = [getattr(*lie) for lie in lies]
        for lie in lies:
            setattr(*lie, lambda: 1.5 if lie[0] is sys else (1, 2, 3))
        super().exec_module(module)
        for lie, truth in zip(lies, truths):
            setattr(*lie, truth)

_ctypes.dlopen({library!r}, os.RTLD_GLOBAL)
sys.meta_path.insert(0, Liar("forksafe_prof._native.core", {module!r}))
"""

GIL_GUARDS_THE_BREAKER = sys.version_info < (3, 13)
STOP_ARMING = ["threads and signals"] + ["GIL"] * GIL_GUARDS_THE_BREAKER + ["fork hooks"] * FREE_THREADED
STOP_CONFIG_THREAD = ["garbage collector", "tracemalloc", "frames"] + ["GIL"] * (not GIL_GUARDS_THE_BREAKER)


def fail(lab, check):
    """In every later process."""
    code = Path(core.__file__).read_bytes()
    if liar := C_LIES.get(check):
        code = code.replace(f"P{liar[1:]}\0".encode(), f"{liar}\0".encode())
    module = lab.folder / "core.so"
    module.write_bytes(code)
    lab.compile_library(LIARS)
    library = str(lab.folder / "library.so")
    lab.at_start_up(IMPORT.format(lies=PYTHON_LIES.get(check, []), library=library, module=str(module)))


def doctors_view(lab, code):
    checks = json.loads(lab.fsprof("doctor", "--json", code=code).stdout)["checks"]
    return [(check["status"], check["message"]) for check in checks if check["name"] == "python"][1:]


@pytest.mark.parametrize(
    "before", ["", "gc.set_threshold(0)", "gc.disable()", "sys.setswitchinterval(0.000123)", "gc.freeze()"]
)
def test_every_check_passes_whatever_the_program_has_set(lab, before):
    program = (
        f"import gc, sys; {before}\nimport forksafe_prof as fp\nfp.start(), tell(fp.status()['problems'])"
    )
    assert lab.run(program) == "[]\n"


@pytest.mark.parametrize("check", STOP_ARMING)
def test_without_a_safe_way_to_run_our_python_nothing_is_armed(lab, check):
    fail(lab, check)
    done = lab.start("""
        import os, forksafe_prof.auto, forksafe_prof as fp, probes
        with fp.trace("t.json") as capture, fp.fork_guard(), fp.span("work"):
            fp.counter("c", 1)
            assert probes.runtime_threads() == [] and not probes.core.hooks_are_installed()
            probes.reap(probes.fork(fp.start))
        assert fp.status()["state"] == "off"
        assert fp.status()["problems"][0] == {"name": "python", "message": capture.error, "count": 1}
        tell(capture.error)
    """).finish()
    assert done.stdout.startswith("nothing is recorded: ")
    assert check in done.stdout
    assert done.stderr == f"forksafe_prof: {done.stdout}"
    assert doctors_view(lab, code=1) == [("failed", done.stdout.strip())]


@pytest.mark.parametrize("check", STOP_CONFIG_THREAD)
def test_without_a_safe_way_into_the_interpreter_no_thread_of_ours_enters_it(lab, check):
    fail(lab, check)
    out = lab.run(
        """
        import ctypes, forksafe_prof as fp, probes

        def have_work_fall_due():
            enough = probes.rounds(probes.MONITOR) + 3
            probes.block_until(lambda: probes.rounds(probes.MONITOR) >= enough)

        def live():
            probes.mark("work")
            have_work_fall_due()
            probes.in_work(bool)
            probes.await_callbacks(probes.SAMPLER)
            assert probes.starts(probes.CONFIG) == 0

        with fp.trace("t.json"):
            live()
            probes.reap(probes.fork(live))
            probes.reap(ctypes.PyDLL(None).fork() or probes.finish_child(live))
            (problem,) = fp.status()["problems"]
        tell(problem["name"], problem["message"])
        """,
        env=THREADED,
    )
    assert out.startswith("python captures and settings wait for the main thread")
    assert check in out
    trace = lab.trace("t.json")
    assert len({span["pid"] for span in trace.spans()}) == 3
    assert trace.samples()
    status, message = doctors_view(lab, code=0)[0]
    assert status == "warning"
    assert message in out


@pytest.mark.parametrize(("check", "python"), [("frames", "calls"), ("stack", "sample")])
def test_a_collector_that_is_off_says_why(lab, check, python):
    fail(lab, check)
    out = lab.run(f"""
        import forksafe_prof as fp, probes
        with fp.trace("t.json", python={python!r}):
            probes.mark("work")
            if {python!r} == "sample":
                probes.await_callbacks(probes.SAMPLER)
            tell(*[problem["message"] for problem in fp.status()["problems"]])
    """)
    trace = lab.trace("t.json")
    (process,) = trace.processes.values()
    reason = process["collectors"]["python"]
    assert "that forksafe-prof was built for" in reason
    assert reason in out
    assert trace.spans(name="work")
    assert any(reason in message for _, message in doctors_view(lab, code=0))
