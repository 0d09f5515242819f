"""A program that makes or joins namespaces finds itself alone, as it would without us."""

import sys

import pytest

from tests.control.dynolog.peers import unshared

needs_os_unshare = pytest.mark.skipif(sys.version_info < (3, 12), reason="os.unshare came with 3.12")
AS_PID_1 = ("--pid", "--fork", "--mount-proc")
IMPORTS = "import ctypes, os, forksafe_prof as fp, probes\n"


def run(lab, program, *flags, beats=0):
    """Long work calls tell() `beats` times, so that only silence counts as a hang."""
    running = lab.spawn(*unshared(*flags), lab.python, lab.script(IMPORTS + program))
    for _ in range(beats):
        running.hear()
    done = running.finish()
    assert done.stderr == ""
    return done.stdout


@pytest.mark.parametrize("fork", ["os.fork", "libc.fork", "fork_with_no_handlers"])
def test_pid_1_can_fork_pid_1_of_another_namespace(lab, fork):
    program = f"""if True:
        libc = ctypes.PyDLL(None)
        def fork_with_no_handlers():
            probes.core.halt_threads(2**62)  # or one of ours could hold a lock of libc's
            pid = getattr(libc, "_Fork", libc.fork)()
            if pid: probes.core.reopen_threads()
            return pid
        with fp.trace("t.json"):
            probes.mark("before")
            assert ctypes.CDLL(None).unshare(0x20000000) == 0  # CLONE_NEWPID
            if child := {fork}():
                probes.reap(child)
                probes.mark("after")
            else:
                tell(os.getpid(), fp.status()["role"])
                probes.mark("in the child")
        tell("left the block")
    """
    assert run(lab, program, *AS_PID_1).splitlines() == ["1 forked child", "left the block", "left the block"]
    assert [span["name"] for span in lab.trace("t.json").spans(pid=1)] == ["before", "after"]


def test_a_run_keeps_two_processes_apart_that_are_both_pid_1(lab):
    program = """if True:
        probes.mark("parent")
        assert ctypes.CDLL(None).unshare(0x20000000) == 0
        probes.reap(probes.fork(probes.mark, "child"))
    """
    command = (*unshared(*AS_PID_1), lab.python, lab.script(IMPORTS + program))
    lab.fsprof("run", "-o", "t.json", "--", *command)
    trace = lab.trace("t.json")
    parent, child = (trace.processes[span["pid"]] for span in trace.spans())
    assert (parent["os_pid"], child["os_pid"], child["role"]) == (1, 1, "forked child")


@needs_os_unshare
@pytest.mark.parametrize("state", ["armed", "recording"])
def test_a_user_namespace_can_be_made_in_a_child_and_in_its_parent(lab, state):
    program = f"""if True:
        from os import unshare  # a reference from before arming
        def sandbox():
            threads = probes.thread_count()
            unshare(os.CLONE_NEWUSER)
            tell(threads > 1, probes.thread_count() > 1, fp.status()["state"], *probes.problems())
        probes.enter({state!r})
        probes.reap(probes.fork(sandbox))
        sandbox()
    """
    assert run(lab, program, "--mount").splitlines() == [f"True True {state}"] * 2


@needs_os_unshare
@pytest.mark.parametrize("kind", ["mnt", "time", "net"])
def test_every_thread_is_in_the_namespace_that_setns_has_joined(lab, kind):
    program = f"""if True:
        import subprocess
        def namespaces(*tasks):
            return {{os.readlink(f"/proc/{{task}}/ns/{kind}") for task in tasks}}
        command = ["unshare", "--mount", "--time", "--monotonic=9000", "--net", "--fork"]
        command += ["sh", "-c", "echo $$; read _"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            pid = int(other.stdout.readline())
            fp.start()
            assert namespaces(pid) != namespaces("self")
            before_ns = probes.core.now_ns()
            os.setns(os.open(f"/proc/{{pid}}/ns/{kind}", os.O_RDONLY))
            assert 0 < probes.core.now_ns() - before_ns < 9000e9  # our clock has not taken on the offset
            tasks = os.listdir("/proc/self/task")
            tell(len(tasks), namespaces(*tasks) == namespaces(pid))
    """
    assert run(lab, program, "--mount") == "2 True\n"


@needs_os_unshare
@pytest.mark.parametrize("call", ["unshare()", "thread.start(), thread.join()"], ids=["first", "another"])
def test_no_thread_of_ours_keeps_the_descriptors_that_a_thread_has_unshared(lab, call):
    program = f"""if True:
        import threading
        def unshare(): os.unshare(os.CLONE_FILES)
        thread = threading.Thread(target=unshare)
        fp.start()
        reader, writer = os.pipe()
        {call}
        os.close(writer)
        tell(os.read(reader, 1))
    """
    assert run(lab, program, "--mount") == "b''\n"


@needs_os_unshare
def test_a_capture_goes_on_after_unshare_and_its_errors_are_the_same(lab):
    program = """if True:
        def outcomes():
            for call in (lambda: os.unshare(-1), lambda: os.setns("x"), lambda: os.setns(fd=0, nstype=0)):
                try:
                    call()
                except Exception as error:
                    yield repr(error), error.__traceback__.tb_next.tb_next
        bare = [*outcomes()]
        with fp.trace("t.json"):
            assert [*outcomes()] == bare and len(bare) == 3
            for _ in range(300):
                os.unshare(os.CLONE_THREAD)  # meets the kernel's check for one thread, and changes nothing
                tell()
            os.unshare(os.CLONE_NEWUSER)
            wait_for(lambda: probes.SAMPLER in probes.runtime_threads())
            probes.mark("inside")
    """
    run(lab, program, "--mount", beats=300)
    assert lab.trace("t.json").spans(name="inside")


@needs_os_unshare
def test_a_process_that_may_start_no_thread_after_unshare_says_so(lab):
    program = """if True:
        fp.start()
        os.unshare(os.CLONE_NEWPID)
        tell(*probes.problems())
    """
    assert run(lab, program, "--mount") == "thread-start\n"


@needs_os_unshare
def test_unshare_in_a_preexec_fn_starts_no_thread(lab):
    program = """if True:
        import subprocess
        def sandbox():
            os.unshare(os.CLONE_NEWUSER)
            tell(probes.thread_count())
        fp.start()
        subprocess.run(["true"], preexec_fn=sandbox, check=True)
    """
    assert run(lab, program, "--mount") == "1\n"


def test_a_run_does_not_take_a_worker_in_another_pid_namespace_for_a_silent_one(lab):
    lab.at_start_up("from forksafe_prof._spool import descendants\ndescendants._NEWBORN_NS = 0\n")
    program = """if True:
        import subprocess, sys
        from forksafe_prof._spool import descendants
        worker = "import sys; print(flush=True); sys.stdin.read()"
        command = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", worker]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            other.stdout.readline()
            # As the run's owner scans, but at a moment when the worker is sure to be there.
            capture = fp._worker.lifecycle.current_worker().recording.capture
            scan = descendants.DescendantScan(os.environ["FSPROF_DIR"], capture, python_only=True)
            scan.scan()
            tell(*(process["role"] for process in scan.missing() if worker in process["command"]))
    """
    command = (*unshared("--mount"), lab.python, lab.script(IMPORTS + program))
    assert lab.fsprof("run", "-o", "t.json", "--", *command).stdout == "\n"


def test_a_block_names_the_child_that_it_cannot_reach_in_another_pid_namespace(lab):
    program = """if True:
        (born, is_born), (done, is_done) = os.pipe(), os.pipe()
        with fp.trace("t.json") as t:
            assert ctypes.CDLL(None).unshare(0x20000000) == 0
            child = probes.fork(lambda: (os.write(is_born, b"."), os.read(done, 1)))
            os.read(born, 1)
        os.write(is_done, b".")
        tell(*(f"{p['outcome']}: {p['reason']}" for p in t.processes if p["pid"] == child))
        probes.reap(child)
    """
    assert run(lab, program, "--mount").startswith("skipped: it is in a pid namespace of its own")
