"""A process can lose its core between reading one clock and reading the next."""

import os
import time

from forksafe_prof._base import procfs
from forksafe_prof._control.local.programs import Programs
from forksafe_prof._native import core
from forksafe_prof._spool import owner
from forksafe_prof._spool.selection import Selection
from tests.stalls import STALL_NS, with_each_stall


def test_a_stall_does_not_make_a_process_look_like_a_later_one_with_its_pid(lab):
    pid = lab.start("hear()").pid
    seen_ns, namespace = core.now_ns(), procfs.pid_namespace()
    for found in with_each_stall(lambda: procfs.stat(pid)):
        assert Selection(((pid, found.start_ns),), namespace=namespace).includes_family(
            ((pid, seen_ns),), namespace
        )
    assert procfs.is_alive(pid, seen_ns)


def test_a_stall_does_not_make_an_earlier_process_look_like_this_one():
    earlier_ns = procfs.stat(os.getpid()).start_ns - STALL_NS // 2
    assert all(found.start_ns > earlier_ns for found in with_each_stall(lambda: procfs.stat(os.getpid())))
    assert not procfs.is_alive(os.getpid(), earlier_ns)


def test_a_stall_does_not_shift_a_captures_time_of_day(lab):
    def offset_ns():
        capture = owner.begin(str(lab.home), Selection(), {}, "", None)
        owner.end(capture)
        return capture.wall_ns - capture.start_ns

    truth_ns = min(-time.monotonic_ns() + time.time_ns() for _ in range(100))
    assert max(abs(found_ns - truth_ns) for found_ns in with_each_stall(offset_ns)) < STALL_NS // 2


def test_a_stall_does_not_make_a_program_outlive_its_end(lab, monkeypatch):
    program, scan, ended_ns = lab.spawn("cat"), procfs.ProcessTree.descendants, []
    program.tell(), program.hear()
    programs = Programs()
    programs.look({os.getpid()})

    def scan_and_stall(*args, **keywords):
        found = scan(*args, **keywords)
        program.finish()
        ended_ns.append(core.now_ns())
        return found

    monkeypatch.setattr(procfs.ProcessTree, "descendants", scan_and_stall)
    programs.look({os.getpid()})
    (seen,) = (each for each in programs.all() if each["pid"] == str(program.pid))
    assert int(seen["start_ns"]) < int(seen["end_ns"]) < ended_ns[0]
