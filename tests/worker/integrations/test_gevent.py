"""The real gevent, which replaces threads and locks, and starts a subprocess with a plain fork."""

import textwrap

import pytest

from tests.support import require
from tests.worker.collectors import test_mark_arguments
from tests.worker.collectors.sampled import AWAIT_OWN_SAMPLE
from tests.worker.fork.test_imports import check_forks_inside_start


@pytest.fixture(params=["patched before arming", "patched after arming"])
def gevent_start(request, lab):
    """The first line of a program that is armed and uses gevent."""
    require("gevent")
    # On a free-threaded build gevent turns the GIL on, and Python says so.
    lab.env["PYTHONWARNINGS"] = "ignore:The global interpreter lock:RuntimeWarning"
    lines = ["from gevent import monkey; monkey.patch_all()", "import forksafe_prof.auto"]
    return "; ".join(lines if request.param == "patched before arming" else reversed(lines))


def test_under_gevent_a_process_that_never_yields_is_sampled_and_so_is_its_child(lab, gevent_start):
    """Were our threads greenlets, they would not run here, and the child would have two of each."""
    lab.start_daemon()
    out = lab.run(f"""
        {gevent_start}
        import gc, os, gevent, greenlet, forksafe_prof as fp, probes
{textwrap.indent(AWAIT_OWN_SAMPLE, "    ")}

        def never_yields():
            await_own_sample()
            while not probes.connected():
                pass
            assert probes.runtime_threads() == [probes.MONITOR, probes.SAMPLER]

        def task(name):
            with fp.span(name):
                gevent.sleep(0)

        def work():
            never_yields()
            gevent.joinall([gevent.spawn(task, name) for name in "ab"], raise_error=True)

        with fp.trace("t.json"):
            work()
            tell(os.getpid(), probes.reap(probes.fork(work)))
    """)
    trace, pids = lab.trace("t.json"), list(map(int, out.split()))
    assert sorted(trace.processes) == sorted(pids)
    for pid in pids:
        assert sorted(span["name"] for span in trace.spans(pid=pid)) == ["a", "b"]
        assert any("never_yields" in sample["name"] for sample in trace.samples(pid=pid))


def test_under_gevent_a_subprocess_leaves_no_phantom_worker(lab, gevent_start):
    out = lab.run(f"""
        {gevent_start}
        import os, subprocess, forksafe_prof as fp, probes
        with fp.trace("t.json"):
            for _ in range(5):
                assert subprocess.check_output(["echo", "hello"]) == b"hello\\n"
            probes.await_callbacks(probes.SAMPLER)
        tell(os.getpid())
    """)
    assert list(lab.trace("t.json").processes) == [int(out)]


def test_a_child_forgets_our_import_where_its_locks_name_a_greenlet(lab):
    require("gevent")
    check_forks_inside_start(lab, "import gevent.monkey; gevent.monkey.patch_thread()")


def test_a_timeout_inside_a_span_arguments_method_reaches_the_program_and_a_failure_does_not(lab):
    require("gevent")
    lab.env["PYTHONWARNINGS"] = "ignore:The global interpreter lock:RuntimeWarning"
    body = """
        import gevent, gevent.queue
        tell(*attempts(lambda: gevent.with_timeout(0, gevent.sleep, 1000)))
        tell(*attempts(gevent.queue.Queue().get_nowait))  # Cython raises it, with no arguments
    """
    assert test_mark_arguments.run(lab, body) == ["Timeout", "None"]
