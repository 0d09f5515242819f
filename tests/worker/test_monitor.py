"""The monitor works whatever the interpreter is doing, and Python's part follows it."""

import json

import pytest

from forksafe_prof._spool import layout
from tests.programs import PUPPET, Puppet, capture, end_capture
from tests.support import FREE_THREADED, complaints, wait_for
from tests.worker.collectors.sampled import await_samples, find_thread

# One C call says that it has begun and then blocks, so the GIL is never given up in between.
STUCK = """
    import ctypes, forksafe_prof.auto
    def clean():
        ctypes.PyDLL(None).system(b"echo stuck; read line")  # here
    clean()
"""


def line_marked_here(lab):
    lines = (lab.folder / "program0.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith("# here"))


def await_sampler(pid, wanted=True):
    wait_for(lambda: bool(find_thread(pid, "fsprof-sampler")) is wanted)


def test_a_worker_that_is_stuck_in_c_with_the_gil_finds_a_new_daemon_and_gives_its_stack(lab):
    program = lab.start(STUCK)
    assert program.hear() == "stuck"
    (worker,) = json.loads(lab.fsprof("stacks", "--json").stdout)["workers"]
    (thread,) = worker["threads"]
    assert (thread["frames"][-1]["name"], thread["frames"][-1]["line"]) == ("clean", line_marked_here(lab))
    assert FREE_THREADED or "holding the GIL" in lab.fsprof("stacks").stdout
    program.tell()
    assert program.finish().stderr == ""


def test_a_worker_that_is_stuck_in_c_with_the_gil_is_traced_and_says_what_it_lacks(lab):
    program = lab.start(STUCK)
    assert program.hear() == "stuck"
    command = capture(lab)
    await_samples(lab, program.pid, lambda sampled: sampled.inside("clean"))
    trace = end_capture(lab, command)
    process = trace.processes[program.pid]
    assert (process["outcome"], process["role"], complaints(process)) == ("traced", "program0.py", [])
    assert trace.samples(name="clean") and process["collectors"]["python"] == "ok"
    assert "ran no Python" in process["collectors"]["gc"]
    await_sampler(program.pid, wanted=False)
    program.tell()
    assert program.finish().stderr == ""


@pytest.mark.parametrize("flags", [(), ("--python", "calls")])
def test_a_worker_that_is_blocked_all_through_a_capture_shows_what_it_has_open(lab, flags):
    program = lab.start("""
        import forksafe_prof.auto, forksafe_prof as fp
        with fp.span("waiting"):
            tell(), hear()
    """)
    program.hear()
    command = capture(lab, *flags)
    wanted = b"hear" if flags else b"collector.gpu"  # the last thing that Python's part writes as it begins
    wait_for(lambda: any(wanted in path.read_bytes() for path in lab.home.glob("spools/*/*.seg")))
    await_samples(lab, program.pid, lambda sampled: flags or sampled.inside("hear"))
    lab.ps()
    trace = end_capture(lab, command)
    assert [span["name"] for span in trace.spans()] == ["waiting"]
    assert trace.find(cat="python_function" if flags else "python_sample", name="hear")


def test_a_thread_is_recorded_while_the_main_one_is_blocked(lab):
    program = lab.start("""
        import threading, forksafe_prof.auto, forksafe_prof as fp
        def work():
            tell()
            wait_for(lambda: "gc" in fp.status()["collectors"])
            fp.instant("from a thread")
            tell(), hear()
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
    """)
    program.hear()
    command = capture(lab)
    program.hear()
    assert end_capture(lab, command).find(name="from a thread")


def test_a_recording_is_not_dated_from_before_a_span_that_it_missed(lab):
    """1. The monitor joins, and samples. 2. Python cannot follow, and a span goes by. 3. It follows."""
    puppet = Puppet(lab)
    puppet("fp._worker.lifecycle._lock._owner.update({None: 0})")
    command = capture(lab)
    await_sampler(puppet.pid)
    missed_ns = puppet("mark('missed') or _time.time_ns()")
    puppet("fp._worker.lifecycle._lock._owner.clear(), recording(), mark('kept')")
    trace = end_capture(lab, command)
    assert [span["name"] for span in trace.spans()] == ["kept"]
    assert trace.data["baseTimeNanoseconds"] + 1000 * trace.processes[puppet.pid]["start_us"] > missed_ns


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_that_blocks_at_once_has_its_name(lab, method):
    """Its Python never runs again, and nobody asks."""
    trace = lab.record(f"""
        import multiprocessing, os, signal
        def block(connection):
            os.write(connection.fileno(), b"."), signal.pause()
        if __name__ == "__main__":
            near, far = multiprocessing.Pipe()
            child = multiprocessing.get_context({method!r}).Process(target=block, args=(far,), name="idler")
            child.start()
            os.read(near.fileno(), 1)
            child.kill(), child.join()
    """)
    assert "idler" in trace.roles()


def test_a_command_learns_of_a_new_name_from_a_worker_that_has_blocked_since(lab):
    program = lab.start(PUPPET)
    program.hear()
    lab.ps()
    program.tell("setattr(__import__('multiprocessing').current_process(), 'name', 'renamed')")
    program.hear()
    wait_for(lambda: lab.ps()[program.pid]["role"] == "renamed")


def test_a_worker_is_not_selected_by_a_name_that_it_no_longer_has(lab):
    lab.wait_long_for_work()
    renamed, other = Puppet(lab), Puppet(lab)
    rename = "setattr(__import__('multiprocessing').current_process(), 'name', {!r})".format
    renamed(rename("old")), other(rename("old"))
    wait_for(lambda: [worker["role"] for worker in lab.ps().values()] == ["old", "old"])
    renamed(rename("new"))
    command = capture(lab, "--role", "old")
    other("recording()")
    assert list(end_capture(lab, command).processes) == [other.pid]


COMES_AND_GOES = """
#include <pthread.h>
#include <unistd.h>
static void *call_back(void *callback) {
    while (!((int (*)(void))callback)()) usleep(20000);
    return 0;
}
void run(void *callback) {
    pthread_t thread;
    pthread_create(&thread, 0, call_back, callback);
    pthread_join(thread, 0);
}
"""


def test_python_that_runs_only_in_callbacks_from_a_native_thread_is_recorded(lab):
    """It has a thread state for microseconds, so the process looks like one blocked thread."""
    lab.compile_library(COMES_AND_GOES)
    program = lab.start("""
        import ctypes, forksafe_prof.auto, forksafe_prof as fp
        @ctypes.CFUNCTYPE(ctypes.c_int)
        def callback():
            is_recorded = "gc" in fp.status()["collectors"]
            fp.instant("called back")
            return is_recorded
        tell()
        ctypes.CDLL("./library.so").run(callback)
        tell(), hear()
    """)
    program.hear()
    command = capture(lab)
    program.hear()
    assert end_capture(lab, command).find(name="called back")


def test_a_blocked_worker_gets_a_ring_once_it_can(lab):
    lab.home.mkdir(0o700)
    (pool := lab.home / layout.RING_POOL).touch()
    program = lab.start(
        "import forksafe_prof.auto, forksafe_prof as fp; tell(fp.status()['flight']); hear()",
        env={"FSPROF_FLIGHT": "10s"},
    )
    assert program.hear() == "0"
    pool.unlink()
    await_sampler(program.pid)
