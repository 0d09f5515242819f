"""A program that embeds Python may finalise it and start it again. Our library stays loaded meanwhile."""

import sysconfig

import pytest

from tests.support import complaints

# Takes the place of the interpreter's own main(), since not every Python has a library to link with.
HOST = r"""
#include <Python.h>
#include <dlfcn.h>

static int run_each_script(int count, char **words) {
    setenv("LD_PRELOAD", getenv("EARLIER_PRELOAD"), 1);
    for (int i = 1; i < count; i++) {
        PyConfig config;
        PyConfig_InitPythonConfig(&config);
        config.pathconfig_warnings = 0;
        PyConfig_SetBytesString(&config, &config.program_name, words[0]);
        if (PyStatus_Exception(Py_InitializeFromConfig(&config))) return 2;
        PyConfig_Clear(&config);
        if (PyRun_SimpleFileEx(fopen(words[i], "r"), words[i], 1) || Py_FinalizeEx()) return 1;
    }
    return 0;
}

typedef int Start(void *main, int count, char **words, void *a, void *b, void *c, void *d);
int __libc_start_main(void *main, int count, char **words, void *a, void *b, void *c, void *d) {
    return ((Start *)dlsym(RTLD_NEXT, "__libc_start_main"))(run_each_script, count, words, a, b, c, d);
}
"""
ROUND = """
import gc, os, forksafe_prof as fp
from forksafe_prof._worker.fork import protocol

protocol._EXIT_DEADLINE_NS = 60 * 10**9  # or a stalled thread of ours could last into the next round

@fp.span("decorated {number}")
def round_{number}():
    fp.step()
    gc.collect()
    if not (child := os.fork()):
        with fp.span("child {number}"):
            pass
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

fp.set_role("round {number}")
left_open = fp.span("open {number}").__enter__()
"""


def embedding(lab, *programs):
    """A command that runs each program in an interpreter of its own."""
    lab.compile_library(HOST)
    # From 3.14, a virtual environment's second interpreter does not find the standard C modules by itself.
    folders = (lab.env.get("PYTHONPATH"), sysconfig.get_config_var("DESTSHARED"))
    lab.env["PYTHONPATH"] = ":".join(filter(None, folders))
    earlier = lab.env.get("LD_PRELOAD", "")
    variables = (f"EARLIER_PRELOAD={earlier}", f"LD_PRELOAD={earlier} {lab.folder}/library.so")
    return ("env", *variables, lab.python, *map(lab.script, programs))


def names(events):
    return {event["name"] for event in events if not event["name"].startswith("ProfilerStep")}


@pytest.mark.parametrize("python", ["sample", "calls"])
def test_a_run_has_every_round_as_a_process_with_its_own_spans_and_children(lab, python):
    rounds = [ROUND.format(number=n) + f"round_{n}()\nassert not fp.status()['problems']" for n in range(3)]
    lab.fsprof("run", "-o", "t.json", "--python", python, "--min-call", "0", "--", *embedding(lab, *rounds))
    trace = lab.trace("t.json")
    for n in range(3):
        (process,) = (process for process in trace.processes.values() if process["role"] == f"round {n}")
        assert (process["outcome"], complaints(process)) == ("traced", [])
        assert names(trace.spans(pid=process["pid"])) == {f"decorated {n}", f"open {n}"}
        assert {step["name"] for step in trace.steps(pid=process["pid"])} <= {
            "ProfilerStep#0",
            "ProfilerStep#1",
        }
        (child,) = trace.spans(name=f"child {n}")
        assert trace.processes[child["pid"]]["ppid"] == process["pid"]
        if python == "calls":
            assert any(f"round_{n}" in event["name"] for event in trace.find(pid=process["pid"], ph="X"))


def test_each_round_can_trace_a_block_and_frees_its_flight_ring(lab):
    block = """
with fp.trace("{number}.json.gz"):
    round_{number}()
with fp.trace("t.pftrace"):
    pass
def rings():
    with open("/proc/self/maps") as maps:
        return len({{line.split()[-1] for line in maps if "/flight/" in line and ".ring" in line}})
wait_for(lambda: rings() <= 1)  # the sampler thread lets go of the last round's when it next runs
tell(rings())
"""
    rounds = [(ROUND + block).format(number=n) for n in range(3)]
    done = lab.spawn(*embedding(lab, *rounds), env={"FSPROF_FLIGHT": "30s"}).finish()
    assert (done.stdout, done.stderr) == ("1\n" * 3, "")
    for n in range(3):
        assert names(lab.trace(f"{n}.json.gz").spans()) == {f"decorated {n}", f"open {n}", f"child {n}"}


def test_a_later_round_answers_the_daemon_and_runs_our_python(lab):
    first = "import forksafe_prof.auto"
    second = """
        import forksafe_prof.auto, forksafe_prof as fp
        def second_round():
            tell("ready")
            wait_for(lambda: fp.status()["collectors"].get("gc"))
            tell("recording")
            hear()
        second_round()
    """
    host = lab.spawn(*embedding(lab, first, second))
    assert host.hear() == "ready"
    assert "second_round" in lab.fsprof("stacks").stdout
    lab.start_fsprof("trace", "-d", "1h", "-o", "t.json")
    assert host.hear() == "recording"


def test_a_round_that_does_not_import_us_never_runs_the_python_of_an_earlier_one(lab):
    first = """
        import atexit, os, forksafe_prof.auto
        atexit._clear()  # so our threads outlive the interpreter
        del os.environ["FSPROF"]
    """
    second = """
        import os, sys
        tell("ready")
        wait_for(lambda: os.path.exists("asked"))
        if sys.version_info >= (3, 12):  # these go through our code for the life of the process
            import _tracemalloc
            _tracemalloc.stop(), os.unshare(0)
        tell("forksafe_prof" in sys.modules)
    """
    host = lab.spawn(*embedding(lab, first, second))
    assert host.hear() == "ready"
    lab.fsprof("trace", "-d", "50ms", "-o", "t.json", code=None)
    (lab.folder / "asked").touch()
    assert host.finish().stdout == "False\n"
