"""A worker that has used up its descriptors, as one that leaks them does, still records everything."""

import textwrap

import pytest

from tests.programs import Puppet, capture, end_capture
from tests.support import complaints
from tests.windows import SAMPLE, await_records
from tests.worker.collectors.sampled import preloading
from tests.worker.test_flight import snapshot

USE_UP = """
        import contextlib, os, resource
        def use_up():
            resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))  # below ours, so closing one frees no number
            with contextlib.suppress(OSError):
                while True: os.dup(0)
"""
BEFORE_LINUX_5_9 = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
long syscall(long number, long a, long b, long c, long d, long e, long f) {
    static long (*plain)(long, ...);
    if (!plain) plain = dlsym(RTLD_NEXT, "syscall");
    return number == 436 /* close_range */ ? (errno = ENOSYS, -1) : plain(number, a, b, c, d, e, f);
}
"""


@pytest.mark.parametrize(("python", "is_old_kernel"), [("sample", False), ("calls", False), ("sample", True)])
def test_it_and_its_children_lose_no_event(lab, python, is_old_kernel):
    program = """
        import os, forksafe_prof as fp
        def mark(number):
            with fp.span("noted", number=number, text="x" * 1000): pass
        readable, writable = os.pipe()
        use_up()
        for number in range(300):
            mark(number)
            if number % 100 == 0:
                assert os.waitpid(os.fork() or (mark(number), os._exit(0)), 0)[1] == 0
        os.close(writable)
        assert os.read(readable, 1) == b""  # no thread of ours has kept a copy
    """
    env = preloading(lab, BEFORE_LINUX_5_9) if is_old_kernel else None
    trace = lab.record(USE_UP + program, "--python", python, "--min-call", "0", env=env)
    marks = [[span["args"]["number"] for span in trace.spans(pid=pid)] for pid in trace.processes]
    assert sorted(marks) == sorted([list(range(300)), [0], [100], [200]])
    assert [(p["outcome"], p["dropped"], complaints(p)) for p in trace.processes.values()] == [
        ("traced", 0, [])
    ] * 4
    assert not trace.find(cat="native_state")
    if python == "calls":
        assert len(trace.find(ph="X", name="mark")) == 303


def test_it_joins_a_capture(lab):
    lab.start_daemon()
    puppet = Puppet(lab)
    puppet(f"connected(), exec({textwrap.dedent(USE_UP)!r}, globals()), use_up()")
    command = capture(lab)
    puppet("recording(), mark('kept', 1000)")
    await_records(lab.home, [puppet.pid], SAMPLE)
    trace = end_capture(lab, command)
    assert len(trace.spans(name="kept")) == 1000 and trace.samples(name="<module>")
    assert puppet.problems() == {}


def test_it_can_be_armed_and_gets_a_flight_ring(lab):
    program = """
        import forksafe_prof as fp
        use_up()
        os.environ["FSPROF_FLIGHT"] = "10m"  # not from the start, which would arm it
        fp.start()
        fp.instant("kept")
    """
    lab.run(USE_UP + program)
    assert len(snapshot(lab)[0].find(name="kept")) == 1


def test_a_trace_that_cannot_be_written_can_be_recovered(lab):
    program = """
        import forksafe_prof as fp
        with fp.trace("t.json") as first:
            use_up()
            fp.instant("kept")
        with fp.trace("other.json") as second:
            pass
        tell(first.error), tell(second.error)
    """
    first, second = lab.start(USE_UP + program).finish().stdout.splitlines()
    assert "Too many open files" in first and "fsprof recover" in first and "Too many open files" in second
    lab.fsprof("recover")
    assert len(lab.trace("t.json").find(name="kept")) == 1
